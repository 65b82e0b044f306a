add_executable(kernel_client kernel_client.cpp)
target_link_libraries(kernel_client PRIVATE bitkiln_jit)

foreach(minor 6 8 9)
  add_library(stand_in_nvrtc_${minor} MODULE stand_in_nvrtc.cpp)
  target_compile_definitions(stand_in_nvrtc_${minor} PRIVATE STAND_IN_MINOR=${minor})
  set_target_properties(stand_in_nvrtc_${minor} PROPERTIES
    OUTPUT_NAME nvrtc SUFFIX .so.12 LIBRARY_OUTPUT_DIRECTORY stand_in/12.${minor}
    CXX_VISIBILITY_PRESET default)
  add_dependencies(kernel_client stand_in_nvrtc_${minor})
endforeach()

bitkiln_test(jit SOURCES nvrtc_test.cpp store_test.cpp LIBRARIES bitkiln_builder)
add_dependencies(jit_test kernel_client)
target_compile_definitions(jit_test PRIVATE
  KERNEL_CLIENT="$<TARGET_FILE:kernel_client>"
  STAND_IN_NVRTC_DIRECTORY="$<TARGET_FILE_DIR:stand_in_nvrtc_9>")
