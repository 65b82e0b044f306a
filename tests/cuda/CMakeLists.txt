bitkiln_test(cuda
  SOURCES
    byte_operands_test.cpp
    compile_test.cpp
    decode_test.cpp
    expand_test.cpp
    gpu_layer.cpp
    multiply_test.cpp
    other_gpus_test.cpp
    packing_test.cpp
    schedule_test.cpp
  LIBRARIES bitkiln_gptqmodel GTest::gmock)
# The decoder is instantiated a hundred times, and each instance runs on one record.
set_source_files_properties(decode_test.cpp expand_test.cpp PROPERTIES COMPILE_OPTIONS -O0)
