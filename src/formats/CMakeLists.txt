bitkiln_component(formats
  PUBLIC bitkiln_weight
  PRIVATE bitkiln::json bitkiln::pcre2)
