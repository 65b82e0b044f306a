bitkiln_sources(sources)
add_library(bitkiln SHARED ${sources})
add_library(bitkiln::bitkiln ALIAS bitkiln)
target_include_directories(bitkiln PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(bitkiln PRIVATE
  bitkiln_builder bitkiln_quantize bitkiln_cpu bitkiln_cuda bitkiln_layer bitkiln_model
  bitkiln_gptqmodel)
# Only libbitkiln_torch refers to this.
target_link_options(bitkiln PRIVATE LINKER:--undefined=bitkiln_private_foreign)
target_compile_definitions(bitkiln PRIVATE BITKILN_VERSION="${PROJECT_VERSION}")
target_compile_options(bitkiln PRIVATE -Wall -Wextra $<$<CONFIG:Release>:-O1>)
bitkiln_gcc_options(bitkiln)
target_link_options(bitkiln PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)  # clang leaves a sanitizer's runtime to the program
  target_link_options(bitkiln PRIVATE LINKER:--no-undefined)
endif()
set_property(TARGET bitkiln PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

install(TARGETS bitkiln LIBRARY DESTINATION bitkiln/lib COMPONENT python EXCLUDE_FROM_ALL)
