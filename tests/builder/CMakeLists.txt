bitkiln_test(builder SOURCES includes_test.cpp LIBRARIES bitkiln_builder)
