add_library(bitkiln SHARED
  boundary.cpp
  c_ceilings.cpp
  c_checkpoint.cpp
  c_conversion.cpp
  c_decoder.cpp
  c_experts.cpp
  c_inspect.cpp
  c_jit.cpp
  c_layout.cpp
  c_linear.cpp
  c_machine.cpp
  c_pack_gptq.cpp
  c_rms_norm.cpp
  c_saving.cpp
  c_transforms.cpp
  c_weight.cpp
  foreign.cpp
  layout.cpp
  packed_weights.cpp
)
add_library(bitkiln::bitkiln ALIAS bitkiln)
target_include_directories(bitkiln PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(bitkiln PRIVATE
  bitkiln_core bitkiln_formats bitkiln_jit bitkiln_cpu bitkiln_cuda bitkiln_model
  bitkiln::json bitkiln::xxhash)
target_compile_definitions(bitkiln PRIVATE BITKILN_VERSION="${PROJECT_VERSION}")
target_compile_options(bitkiln PRIVATE -Wall -Wextra)
target_link_options(bitkiln PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)  # clang leaves a sanitizer's runtime to the program
  target_link_options(bitkiln PRIVATE LINKER:--no-undefined)
endif()
set_property(TARGET bitkiln PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

install(TARGETS bitkiln LIBRARY DESTINATION bitkiln/lib COMPONENT python EXCLUDE_FROM_ALL)
