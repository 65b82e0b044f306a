bitkiln_component(core
  SOURCES
    arrangement.cpp
    backend.cpp
    cpuid.cpp
    dtype.cpp
    float_rows.cpp
    hadamard_matrices.cpp
    lowering.cpp
    matrix.cpp
    ragged_blocks.cpp
    reference.cpp
    reference_decoder.cpp
    settings.cpp
    tensor.cpp
    text.cpp
    threads.cpp
    usable_cpus.cpp
    weight.cpp
    weight_archive.cpp
    weight_ops_concat.cpp
    weight_ops_shard.cpp
    weight_validation.cpp
  PUBLIC bitkiln::fmt Threads::Threads
  PRIVATE bitkiln::json bitkiln::xxhash)
