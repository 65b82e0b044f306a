#include "cpu/runtime/isa.hpp"

#include <algorithm>
#include <array>
#include <string>

#if defined(__x86_64__)
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <sys/auxv.h>
#endif

#include "base/cpuid.hpp"
#include "base/error.hpp"
#include "cpu/runtime/dispatch.hpp"

namespace bitkiln::cpu {
namespace {

#if defined(__x86_64__)

// Linux lets a process use the tile registers only once it has asked.
bool may_use_tiles() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

bool runs(Isa isa) {
  const X86Features& features = x86_features();
  switch (isa) {
    case Isa::kAvx2:
      return features.avx2;
    case Isa::kAvxVnni:
      return features.avx_vnni;
    case Isa::kAvx512:
      return features.avx512;
    case Isa::kAvx512Vnni:
      return features.avx512_vnni;
    case Isa::kAvx512Bf16:
      return features.avx512_vnni && features.avx512_bf16;
    case Isa::kAmx:
      return runs(Isa::kAvx512Bf16) && features.amx && may_use_tiles();
    default:
      return false;
  }
}

constexpr std::string_view kMinimum = "AVX2, FMA and F16C";

#else

bool runs(Isa isa) { return isa == Isa::kNeon && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

constexpr std::string_view kMinimum = "NEON with dot products";

#endif

// Intel's cores take longer over a bf16 dot product than over the two FMAs that it replaces.
bool is_worthwhile(Isa isa) { return isa != Isa::kAvx512Bf16 || !x86_features().is_intel; }

std::string names_of(const std::vector<Isa>& isas) {
  std::string names;
  for (const Isa isa : isas) names += text("{}{}", names.empty() ? "" : ", ", name_of(isa));
  return names;
}

}  // namespace

std::string_view name_of(Isa isa) {
  constexpr std::array kNames{"avx2",        "avx_vnni", "avx512", "avx512_vnni",
                              "avx512_bf16", "amx",      "neon"};
  return kNames.at(static_cast<size_t>(isa));
}

std::vector<Isa> supported_isas() {
  static const std::vector<Isa> supported = [] {
    std::vector<Isa> isas = built_isas();
    std::erase_if(isas, [](Isa isa) { return !runs(isa); });
    return isas;
  }();
  return supported;
}

Isa chosen_isa() {
  const std::vector<Isa> supported = supported_isas();
  if (supported.empty()) fail("the CPU kernels need {}, which this CPU lacks", kMinimum);
  const std::string wanted = environment("BITKILN_CPU_ISA");
  if (wanted.empty()) return *std::find_if(supported.rbegin(), supported.rend(), is_worthwhile);
  for (const Isa isa : built_isas()) {
    if (name_of(isa) != wanted) continue;
    if (std::ranges::count(supported, isa) != 0) return isa;
    fail("BITKILN_CPU_ISA is '{}', which this CPU lacks; it has {}", wanted, names_of(supported));
  }
  fail("BITKILN_CPU_ISA is '{}'; expected one of {}", wanted, names_of(built_isas()));
}

bool streams_into_l2() {
  const X86Features& features = x86_features();
  // Zen 3 is of Zen 4's family, but has no AVX-512.
  return features.is_intel || (features.is_amd && features.family == 0x19 && features.avx512);
}

}  // namespace bitkiln::cpu
