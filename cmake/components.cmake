# Sets `variable` to the C++ files in and under the current directory, but for the folders named.
function(bitkiln_sources variable)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  foreach(folder IN LISTS ARGN)
    list(FILTER files EXCLUDE REGEX "^${folder}/")
  endforeach()
  set(${variable} ${files} PARENT_SCOPE)
endfunction()

# Options for a Release build by GCC. It also collects its own garbage less often, which saves a
# twentieth of its time.
function(bitkiln_gcc_options target)
  set(options ${ARGN} --param=ggc-min-heapsize=524288)
  target_compile_options(${target} PRIVATE
    "$<$<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU>>:${options}>")
endfunction()

# What -O3 does for loops is worth its time, and its eager inlining is not. Clang's -O2 has the first.
function(bitkiln_optimize target)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O2>)
  bitkiln_gcc_options(${target} -ftree-vectorize -fvect-cost-model=dynamic -fpeel-loops
                      -funswitch-loops -fversion-loops-for-strides)
endfunction()

# One static library per directory of src/. A component may include only what it links.
# COLD is for code with no loop over weights and none on a call's path: it compiles twice as fast.
function(bitkiln_component name)
  cmake_parse_arguments(ARG "COLD" "" "EXCEPT;PUBLIC;PRIVATE" ${ARGN})
  bitkiln_sources(sources ${ARG_EXCEPT})
  add_library(bitkiln_${name} STATIC ${sources})
  target_include_directories(bitkiln_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(bitkiln_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  # The formats define each rounding, so the compiler may not fuse a multiply with an add.
  target_compile_options(bitkiln_${name} PRIVATE -Wall -Wextra -ffp-contract=off)
  if(ARG_COLD)
    target_compile_options(bitkiln_${name} PRIVATE $<$<CONFIG:Release>:-Og>)
    bitkiln_gcc_options(bitkiln_${name})
  else()
    bitkiln_optimize(bitkiln_${name})
  endif()
endfunction()

# Gives a component `function`, which returns the text of the device code that the patterns match.
function(bitkiln_embed name function)
  set(root ${PROJECT_SOURCE_DIR}/src)
  set(script ${PROJECT_SOURCE_DIR}/cmake/embed_sources.cmake)
  list(TRANSFORM ARGN PREPEND ${root}/ OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${patterns})
  list(JOIN files "," joined)
  add_custom_command(
    OUTPUT embedded.cpp
    COMMAND ${CMAKE_COMMAND} -DROOT=${root} -DFILES=${joined} -DFUNCTION=${function}
            -DOUTPUT=embedded.cpp -P ${script}
    DEPENDS ${files} ${script}
    VERBATIM)
  target_sources(bitkiln_${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
  set_source_files_properties(embedded.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# One GoogleTest program per directory of tests/.
function(bitkiln_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_link_libraries(${name}_test PRIVATE bitkiln_test_support GTest::gtest_main ${ARG_LIBRARIES})
  target_compile_options(${name}_test PRIVATE -Wall -Wextra -O1)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()
