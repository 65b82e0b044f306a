bitkiln_component(layer PUBLIC bitkiln_backend PRIVATE bitkiln_cpu bitkiln_cuda)
target_include_directories(bitkiln_layer PUBLIC ${PROJECT_SOURCE_DIR}/include)
