bitkiln_component(model COLD PUBLIC bitkiln_backend PRIVATE bitkiln::json)
