bitkiln_test(core
  SOURCES
    dtype_test.cpp
    lowering_test.cpp
    threads_test.cpp
    usable_cpus_test.cpp
  LIBRARIES bitkiln_core)
