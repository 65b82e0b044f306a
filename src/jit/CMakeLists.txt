bitkiln_component(jit
  SOURCES
    cache_root.cpp file_lock.cpp files.cpp manifest.cpp store.cpp
    nvrtc.cpp nvrtc_library.cpp
    builder/build.cpp builder/compile_commands.cpp builder/default_flags.cpp builder/flags.cpp
    builder/includes.cpp builder/inputs.cpp builder/jobs.cpp builder/linker_inputs.cpp
    builder/plain_paths.cpp builder/plan.cpp builder/process.cpp builder/steps.cpp
    builder/toolchain.cpp builder/tree.cpp builder/waiting.cpp builder/words.cpp
  PUBLIC bitkiln_core
  PRIVATE bitkiln::json bitkiln::xxhash Threads::Threads ${CMAKE_DL_LIBS})
