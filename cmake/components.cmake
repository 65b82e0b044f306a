# One static library per directory of src/. A component may include only what it links.
function(bitkiln_component name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(bitkiln_${name} STATIC ${ARG_SOURCES})
  target_include_directories(bitkiln_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(bitkiln_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  # The formats define each rounding, so the compiler may not fuse a multiply with an add.
  target_compile_options(bitkiln_${name} PRIVATE -Wall -Wextra -ffp-contract=off)
endfunction()

# One GoogleTest program per directory of tests/.
function(bitkiln_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_link_libraries(${name}_test PRIVATE bitkiln_test_support GTest::gtest_main ${ARG_LIBRARIES})
  target_compile_options(${name}_test PRIVATE -Wall -Wextra -O1)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()
