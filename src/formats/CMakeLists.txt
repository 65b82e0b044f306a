bitkiln_component(formats
  PUBLIC bitkiln_weight
  PRIVATE bitkiln::json bitkiln::pcre2 bitkiln::xxhash)
# Each reader has private functions of the same names.
file(GLOB readers CONFIGURE_DEPENDS readers/*.cpp)
set_source_files_properties(${readers} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
