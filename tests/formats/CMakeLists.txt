bitkiln_test(formats
  SOURCES
    archive_test.cpp
    checkpoint_test.cpp
    config_test.cpp
    golden_test.cpp
    module_writer_test.cpp
    quantize_test.cpp
    readers_test.cpp
    weight_ops_test.cpp
  LIBRARIES bitkiln_formats)
