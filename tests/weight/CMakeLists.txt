bitkiln_test(weight SOURCES archive_test.cpp lowering_test.cpp weight_ops_test.cpp)
