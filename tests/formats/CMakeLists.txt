bitkiln_test(formats
  SOURCES
    checkpoint_test.cpp
    config_test.cpp
    golden_test.cpp
    module_writer_test.cpp
    readers_test.cpp
  LIBRARIES bitkiln_quantize)
