bitkiln_test(gptqmodel SOURCES foreign_test.cpp LIBRARIES bitkiln_gptqmodel GTest::gmock)
