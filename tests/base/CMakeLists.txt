bitkiln_test(base SOURCES dtype_test.cpp threads_test.cpp usable_cpus_test.cpp)
