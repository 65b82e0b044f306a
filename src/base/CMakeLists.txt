bitkiln_component(base PUBLIC bitkiln::fmt Threads::Threads PRIVATE bitkiln::xxhash)
