bitkiln_component(formats
  SOURCES
    checkpoint.cpp
    config.cpp
    config_compressed_tensors.cpp
    config_rules.cpp
    json.cpp
    layout.cpp
    mapped_file.cpp
    pattern.cpp
    planes.cpp
    read.cpp
    readers/awq_gemm.cpp
    readers/awq_gemv.cpp
    readers/compressed_tensors.cpp
    readers/exl2.cpp
    readers/exl3.cpp
    readers/fp4.cpp
    readers/fp8.cpp
    readers/gptq.cpp
    readers/module.cpp
    readers/paroquant.cpp
    readers/qqq.cpp
    round_to_nearest.cpp
    safetensors.cpp
    safetensors_directory.cpp
  PUBLIC bitkiln_core
  PRIVATE bitkiln::json bitkiln::pcre2)
