bitkiln_test(formats
  SOURCES
    golden_test.cpp
    weight_ops_test.cpp
  LIBRARIES bitkiln_formats)
