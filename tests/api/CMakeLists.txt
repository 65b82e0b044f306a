# The test sees only what users see, so it links neither the components nor their test support.
add_executable(api_test api_test.cpp)
target_link_libraries(api_test PRIVATE bitkiln GTest::gtest_main Threads::Threads)
target_compile_options(api_test PRIVATE -Wall -Wextra)
set(example_checkpoint ${PROJECT_SOURCE_DIR}/tests/data/vectors/awq/gemm_g128.safetensors)
target_compile_definitions(api_test PRIVATE BITKILN_EXAMPLE_CHECKPOINT="${example_checkpoint}")
gtest_discover_tests(api_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)

add_test(NAME installed_package
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_package ${PROJECT_BINARY_DIR} ${example_checkpoint})
