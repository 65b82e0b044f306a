add_library(bitkiln_fuzz_targets STATIC
  cache_target.cpp file_targets.cpp reader_targets.cpp usable_weight.cpp)
target_link_libraries(bitkiln_fuzz_targets
  PUBLIC bitkiln_test_support bitkiln_builder bitkiln_quantize bitkiln_cpu bitkiln_cuda)

bitkiln_test(fuzz SOURCES fuzz_test.cpp LIBRARIES bitkiln_fuzz_targets)

if(BITKILN_BUILD_FUZZER)
  # Coverage guides the search through the parsers. In the kernels it would only cost time.
  foreach(component base weight formats jit builder)
    target_compile_options(bitkiln_${component} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
  # Once sanitized, the kernels' unrolled loops take minutes a file to optimise.
  get_target_property(isas bitkiln_cpu BITKILN_ISAS)
  foreach(isa IN LISTS isas)
    target_compile_options(bitkiln_cpu_${isa} PRIVATE -O0)
  endforeach()
  add_executable(fuzzer fuzzer.cpp)
  target_link_libraries(fuzzer PRIVATE bitkiln_fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
