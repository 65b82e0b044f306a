add_library(bitkiln_test_support STATIC
  random_weight.cpp
  thinned_weights.cpp
  vectors.cpp)
target_include_directories(bitkiln_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(bitkiln_test_support PUBLIC bitkiln_formats)
target_compile_definitions(bitkiln_test_support
  PRIVATE BITKILN_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
