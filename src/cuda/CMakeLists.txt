bitkiln_component(cuda PUBLIC bitkiln_backend bitkiln_jit PRIVATE ${CMAKE_DL_LIBS})
bitkiln_embed(cuda kernel_headers backend/activation.hpp backend/column_block.hpp weight/element.hpp cuda/kernels/*)
