#include "cpu/runtime/dispatch.hpp"

#include <array>

#include "base/error.hpp"

// Each build of simd/ defines some of these in a namespace of its own.
#define BITKILN_DECLARE_KERNELS(isa)               \
  namespace bitkiln::cpu::isa {                    \
  extern const RowKernels kRowKernels;             \
  extern const TransformKernels kTransformKernels; \
  extern const ElementKernels kElementKernels;     \
  extern const ProductKernels kProductKernels;     \
  extern const Engine kFp32Engine;                 \
  extern const Engine kRaggedEngine;               \
  extern const Engine kInt8Engine;                 \
  extern const Engine kBf16Engine;                 \
  }

BITKILN_DECLARE_KERNELS(avx2)
BITKILN_DECLARE_KERNELS(avx_vnni)
BITKILN_DECLARE_KERNELS(avx512)
BITKILN_DECLARE_KERNELS(avx512_vnni)
BITKILN_DECLARE_KERNELS(avx512_bf16)
BITKILN_DECLARE_KERNELS(amx)
BITKILN_DECLARE_KERNELS(neon)

namespace bitkiln::cpu {
namespace {

// An extension brings engines, and takes all else from the set that it extends.
#define BITKILN_KERNELS_OF(isa)                                                             \
  &isa::kRowKernels, &isa::kTransformKernels, &isa::kElementKernels, &isa::kProductKernels, \
      &isa::kFp32Engine, &isa::kRaggedEngine

constexpr std::array kBuilds = {
#if defined(__x86_64__)
    Kernels{Isa::kAvx2, BITKILN_KERNELS_OF(avx2), &avx2::kInt8Engine, nullptr},
    Kernels{Isa::kAvxVnni, BITKILN_KERNELS_OF(avx2), &avx_vnni::kInt8Engine, nullptr},
    Kernels{Isa::kAvx512, BITKILN_KERNELS_OF(avx512), &avx512::kInt8Engine, nullptr},
    Kernels{Isa::kAvx512Vnni, BITKILN_KERNELS_OF(avx512), &avx512_vnni::kInt8Engine, nullptr},
    Kernels{Isa::kAvx512Bf16, BITKILN_KERNELS_OF(avx512), &avx512_vnni::kInt8Engine,
            &avx512_bf16::kBf16Engine},
    Kernels{Isa::kAmx, BITKILN_KERNELS_OF(avx512), &amx::kInt8Engine, &amx::kBf16Engine},
#else
    Kernels{Isa::kNeon, BITKILN_KERNELS_OF(neon), &neon::kInt8Engine, nullptr},
#endif
};

}  // namespace

std::vector<Isa> built_isas() {
  std::vector<Isa> isas;
  isas.reserve(kBuilds.size());
  for (const Kernels& build : kBuilds) isas.push_back(build.isa);
  return isas;
}

const Kernels& kernels_of(Isa isa) {
  for (const Kernels& build : kBuilds) {
    if (build.isa == isa) return build;
  }
  fail("{} belongs to another architecture", name_of(isa));
}

}  // namespace bitkiln::cpu
