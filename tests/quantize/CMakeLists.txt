bitkiln_test(quantize SOURCES quantize_test.cpp LIBRARIES bitkiln_quantize)
