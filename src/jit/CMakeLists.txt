bitkiln_component(jit COLD PUBLIC bitkiln_base PRIVATE ${CMAKE_DL_LIBS})
