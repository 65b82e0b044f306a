# Each library comes from the system if it is there, else from a pinned release. All are
# header-only or linked statically, so libbitkiln.so needs none of them at run time.
include(FetchContent)

find_package(Threads REQUIRED)

function(bitkiln_fetch_sources name repository tag)
  # SOURCE_SUBDIR names no directory, so the project's own build is not added.
  FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON
                       SOURCE_SUBDIR no-build)
  FetchContent_MakeAvailable(${name})
  set(${name}_SOURCE_DIR ${${name}_SOURCE_DIR} PARENT_SCOPE)
endfunction()

# Defines the target bitkiln::<name> for a library that is used through its headers alone.
function(bitkiln_header_library name)
  cmake_parse_arguments(ARG "" "HEADER;REPOSITORY;TAG;SUBDIRECTORY" "DEFINITIONS" ${ARGN})
  find_path(BITKILN_${name}_INCLUDE_DIR ${ARG_HEADER})
  set(directory ${BITKILN_${name}_INCLUDE_DIR})
  if(NOT directory)
    bitkiln_fetch_sources(${name} ${ARG_REPOSITORY} ${ARG_TAG})
    set(directory ${${name}_SOURCE_DIR}/${ARG_SUBDIRECTORY})
  endif()
  add_library(bitkiln::${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(bitkiln::${name} INTERFACE ${directory})
  target_compile_definitions(bitkiln::${name} INTERFACE ${ARG_DEFINITIONS})
endfunction()

bitkiln_header_library(fmt HEADER fmt/format.h DEFINITIONS FMT_HEADER_ONLY
  REPOSITORY https://github.com/fmtlib/fmt TAG 9.1.0 SUBDIRECTORY include)
bitkiln_header_library(json HEADER nlohmann/json.hpp
  REPOSITORY https://github.com/nlohmann/json TAG v3.11.2 SUBDIRECTORY include)
bitkiln_header_library(xxhash HEADER xxhash.h DEFINITIONS XXH_INLINE_ALL
  REPOSITORY https://github.com/Cyan4973/xxHash TAG v0.8.1 SUBDIRECTORY .)

add_library(bitkiln::pcre2 INTERFACE IMPORTED GLOBAL)
target_compile_definitions(bitkiln::pcre2 INTERFACE PCRE2_CODE_UNIT_WIDTH=8 PCRE2_STATIC)
find_library(BITKILN_PCRE2_LIBRARY libpcre2-8.a)
find_path(BITKILN_PCRE2_INCLUDE_DIR pcre2.h)
if(BITKILN_PCRE2_LIBRARY AND BITKILN_PCRE2_INCLUDE_DIR)
  target_include_directories(bitkiln::pcre2 INTERFACE ${BITKILN_PCRE2_INCLUDE_DIR})
  target_link_libraries(bitkiln::pcre2 INTERFACE ${BITKILN_PCRE2_LIBRARY})
else()
  set(PCRE2_BUILD_PCRE2GREP OFF CACHE BOOL "")
  set(PCRE2_BUILD_TESTS OFF CACHE BOOL "")
  set(PCRE2_STATIC_PIC ON CACHE BOOL "")
  FetchContent_Declare(pcre2 GIT_REPOSITORY https://github.com/PCRE2Project/pcre2
                       GIT_TAG pcre2-10.44 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(pcre2)
  set_property(DIRECTORY ${pcre2_SOURCE_DIR} PROPERTY EXCLUDE_FROM_ALL ON)
  target_link_libraries(bitkiln::pcre2 INTERFACE pcre2-8-static)
endif()
