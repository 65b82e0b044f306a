bitkiln_test(cuda_ops SOURCES compile_test.cpp LIBRARIES bitkiln_cuda bitkiln_model GTest::gmock)
