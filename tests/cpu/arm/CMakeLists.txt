# The CPU backend and its tests alone, for a cross compiler. The readers are left out, and with them
# the golden vectors, since they need PCRE2 built for the target.
cmake_minimum_required(VERSION 3.25)
project(bitkiln_arm LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
cmake_path(SET PROJECT_SOURCE_DIR NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
find_package(Threads REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/components.cmake)

# Debian's cross compiler finds these headers where the native one does.
foreach(library fmt json xxhash)
  add_library(bitkiln::${library} INTERFACE IMPORTED)
endforeach()
add_compile_definitions(FMT_HEADER_ONLY XXH_INLINE_ALL)

foreach(component base weight backend cpu)
  add_subdirectory(${PROJECT_SOURCE_DIR}/src/${component} ${component})
endforeach()

# Tests are quicker to build without optimisation, and spend their time in the library.
add_compile_options(-O0)
add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
file(GLOB tests CONFIGURE_DEPENDS ../*.cpp)
list(FILTER tests EXCLUDE REGEX "vectors_test")
add_executable(cpu_test ${tests} ../../support/random_weight.cpp)
target_include_directories(cpu_test PRIVATE ../..)
target_link_libraries(cpu_test PRIVATE bitkiln_cpu gmock_main)
