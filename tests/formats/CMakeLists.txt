bitkiln_test(formats
  SOURCES
    archive_test.cpp
    checkpoint_test.cpp
    config_test.cpp
    fuzz_target.cpp
    fuzz_test.cpp
    golden_test.cpp
    quantize_test.cpp
    readers_test.cpp
    weight_ops_test.cpp
  LIBRARIES bitkiln_formats)

if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(formats_fuzzer fuzz_target.cpp fuzzer.cpp)
  target_link_libraries(formats_fuzzer PRIVATE bitkiln_test_support)
  target_link_options(formats_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
