add_library(bitkiln_test_support STATIC
  random_weight.cpp)
target_include_directories(bitkiln_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(bitkiln_test_support PUBLIC bitkiln_core)
