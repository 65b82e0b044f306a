cmake_minimum_required(VERSION 3.25)
project(bitkiln VERSION 0.1.0 LANGUAGES C CXX)

option(BITKILN_BUILD_TESTS "Build the C++ tests" OFF)
option(BITKILN_BUILD_FUZZER "With the tests, build one for libFuzzer; this needs clang" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/dependencies.cmake)
include(cmake/components.cmake)

set(BITKILN_COMPONENTS
  base weight backend jit builder formats quantize cpu cuda layer model gptqmodel api torch)
foreach(component IN LISTS BITKILN_COMPONENTS)
  add_subdirectory(src/${component})
endforeach()
include(cmake/package.cmake)

if(BITKILN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench/tune)
endif()
