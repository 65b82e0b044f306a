option(BITKILN_BUILD_TORCH "Build the torch operators, which the Python package needs" OFF)
if(NOT BITKILN_BUILD_TORCH)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util; print(importlib.util.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_directory OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_library(torch_cpu torch_cpu HINTS ${torch_directory}/lib REQUIRED NO_CACHE)

bitkiln_sources(sources)
file(GLOB stand_ins CONFIGURE_DEPENDS ../gptqmodel/operators/*.cpp)
add_library(bitkiln_torch MODULE ${sources} ${stand_ins})
# Only torch's own headers: beside them lies its copy of fmt, which would hide ours.
set(headers ${CMAKE_CURRENT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${headers})
file(CREATE_LINK ${torch_directory}/include/torch ${headers}/torch SYMBOLIC)
target_include_directories(bitkiln_torch SYSTEM PRIVATE ${headers})
# Only the stable ABI of torch 2.10, so that one build serves that release and all later ones.
target_compile_definitions(bitkiln_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_compile_options(bitkiln_torch PRIVATE -Wall -Wextra)
bitkiln_optimize(bitkiln_torch)
target_link_libraries(bitkiln_torch PRIVATE bitkiln bitkiln_weight ${torch_cpu} ${CMAKE_DL_LIBS})
target_link_options(bitkiln_torch PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_target_properties(bitkiln_torch PROPERTIES INSTALL_RPATH $ORIGIN)

install(TARGETS bitkiln_torch LIBRARY DESTINATION bitkiln/lib COMPONENT python EXCLUDE_FROM_ALL)
