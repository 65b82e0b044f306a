bitkiln_test(formats
  SOURCES
    golden_test.cpp
  LIBRARIES bitkiln_formats)
