#include <string>

#include "api/boundary.hpp"
#include "cpu/runtime/ceilings.hpp"
#include "cuda/runtime/read_floor.hpp"

using namespace bitkiln;

// JSON, for the benchmark.
BITKILN_PRIVATE bitkiln_status bitkiln_private_cpu_ceilings(int64_t bytes, int32_t threads,
                                                            const char** ceilings) {
  return api::guard([&] {
    const cpu::Kernels& kernels = cpu::kernels_of(cpu::chosen_isa());
    std::string peaks;
    for (const cpu::Engine* engine : {kernels.fp32, kernels.bf16, kernels.int8}) {
      if (engine == nullptr) continue;
      peaks += text("{}\"{}\": {}", peaks.empty() ? "" : ", ", engine->name,
                    cpu::peak_operations(*engine, threads) / 1e9);
    }
    api::return_text(
        text(R"({{"isa": "{}", "read_gb_per_s": {}, "gops": {{{}}}}})", cpu::name_of(kernels.isa),
             cpu::read_bandwidth(kernels, bytes, threads) / 1e9, peaks),
        ceilings);
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_gpu_read(const void* bytes, int64_t count,
                                                        void* sink, int32_t blocks_per_sm,
                                                        int32_t device, void* stream) {
  return api::guard([&] { cuda::launch_read(bytes, count, sink, blocks_per_sm, device, stream); });
}
