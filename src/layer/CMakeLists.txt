bitkiln_component(layer PUBLIC bitkiln_backend PRIVATE bitkiln_cpu bitkiln_cuda bitkiln::xxhash)
target_include_directories(bitkiln_layer PUBLIC ${PROJECT_SOURCE_DIR}/include)
