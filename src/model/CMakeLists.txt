bitkiln_component(model
  SOURCES
    description.cpp
    state_description.cpp
    step.cpp
  PUBLIC bitkiln_core
  PRIVATE bitkiln::json)
