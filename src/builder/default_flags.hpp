#pragma once

#include "builder/request.hpp"

namespace bitkiln::jit {

struct FlagOptions {
  std::string level = "O3";  // GPTQMODEL_NVCC_COMPILE_LEVEL overrides it
  std::string standard = "c++17";
  bool enable_bf16 = false;
  std::optional<bool> cxx11_abi;

  // For nvcc alone.
  bool parallel = true;
  std::string threads;  // else NVCC_THREADS, else 8
  bool ptxas_optimizations = false;
  bool ptxas_verbose = true;
  bool line_info = false;
  bool compress_fatbin = false;
  bool suppress_diagnostics = false;
};

Words default_cflags(const FlagOptions& options);
Words default_cuda_cflags(const FlagOptions& options);

// nvcc's -gencode flags for TORCH_CUDA_ARCH_LIST and the visible GPUs.
Words cuda_arch_flags(const Gpus& gpus);

}  // namespace bitkiln::jit
