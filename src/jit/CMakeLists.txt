bitkiln_component(jit
  SOURCES
    cache_root.cpp file_lock.cpp files.cpp manifest.cpp settings.cpp store.cpp
    nvrtc.cpp nvrtc_library.cpp
  PUBLIC bitkiln_core
  PRIVATE bitkiln::xxhash Threads::Threads ${CMAKE_DL_LIBS})
