add_executable(kernel_client kernel_client.cpp)
target_link_libraries(kernel_client PRIVATE bitkiln_jit)

add_library(stand_in_nvrtc MODULE stand_in_nvrtc.cpp)
set_target_properties(stand_in_nvrtc PROPERTIES
  OUTPUT_NAME nvrtc SUFFIX .so.12 LIBRARY_OUTPUT_DIRECTORY stand_in CXX_VISIBILITY_PRESET default)

bitkiln_test(jit SOURCES includes_test.cpp nvrtc_test.cpp store_test.cpp LIBRARIES bitkiln_jit)
add_dependencies(jit_test kernel_client stand_in_nvrtc)
target_compile_definitions(jit_test PRIVATE
  KERNEL_CLIENT="$<TARGET_FILE:kernel_client>"
  STAND_IN_NVRTC_DIRECTORY="$<TARGET_FILE_DIR:stand_in_nvrtc>")
