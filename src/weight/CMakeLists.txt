bitkiln_component(weight PUBLIC bitkiln_base)
