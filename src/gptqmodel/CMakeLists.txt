# The operators belong to libbitkiln_torch, which src/torch builds.
bitkiln_component(gptqmodel EXCEPT operators PUBLIC bitkiln_cuda)
target_include_directories(bitkiln_gptqmodel PUBLIC ${PROJECT_SOURCE_DIR}/include)
bitkiln_embed(gptqmodel job_headers gptqmodel/kernels/*)
