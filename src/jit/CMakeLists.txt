bitkiln_component(jit COLD PUBLIC bitkiln_base PRIVATE bitkiln::xxhash ${CMAKE_DL_LIBS})
# A hit hashes its entry.
set_source_files_properties(files.cpp PROPERTIES COMPILE_OPTIONS -O2)
