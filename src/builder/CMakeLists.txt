bitkiln_component(builder COLD PUBLIC bitkiln_jit PRIVATE bitkiln::json)
