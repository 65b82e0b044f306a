# It has the driver's soname, so a program that links it finds it in place of any real driver.
add_library(stand_in_driver SHARED stand_in_driver.cpp)
set_target_properties(stand_in_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY stand_in CXX_VISIBILITY_PRESET default)
# Like the real driver, it has its own names for the types of its arguments.
target_compile_options(stand_in_driver PRIVATE $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)

bitkiln_test(cuda_runtime SOURCES driver_test.cpp LIBRARIES bitkiln_cuda stand_in_driver)
add_dependencies(cuda_runtime_test stand_in_nvrtc_9)
target_compile_definitions(cuda_runtime_test PRIVATE
  STAND_IN_NVRTC_DIRECTORY="$<TARGET_FILE_DIR:stand_in_nvrtc_9>")
