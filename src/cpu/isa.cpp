#include "cpu/isa.hpp"

#include <algorithm>
#include <array>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <sys/auxv.h>
#endif

#include "core/error.hpp"
#include "cpu/dispatch.hpp"

namespace bitkiln::cpu {
namespace {

#if defined(__x86_64__)

// Some compilers' __builtin_cpu_supports does not know these two.
bool has_f16c() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

bool has_avx_vnni() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & bit_AVXVNNI) != 0;
}

// Linux lets a process use the tile registers only once it has asked.
bool may_use_amx() {
  constexpr unsigned kTilesBf16AndInt8 = 1U << 24 | 1U << 22 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kTilesBf16AndInt8) == kTilesBf16AndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

bool runs(Isa isa) {
  switch (isa) {
    case Isa::kAvx2:
      return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    case Isa::kAvxVnni:
      return runs(Isa::kAvx2) && has_avx_vnni();
    case Isa::kAvx512:
      return runs(Isa::kAvx2) && __builtin_cpu_supports("avx512f") &&
             __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
             __builtin_cpu_supports("avx512vl");
    case Isa::kAvx512Vnni:
      return runs(Isa::kAvx512) && __builtin_cpu_supports("avx512vnni");
    case Isa::kAvx512Bf16:
      return runs(Isa::kAvx512Vnni) && __builtin_cpu_supports("avx512bf16");
    case Isa::kAmx:
      return runs(Isa::kAvx512Bf16) && may_use_amx();
    default:
      return false;
  }
}

bool is_intel() { return __builtin_cpu_is("intel"); }

// Zen 3 is of the same family, but has no AVX-512.
bool is_zen4() { return __builtin_cpu_is("amdfam19h") && __builtin_cpu_supports("avx512f"); }

constexpr std::string_view kMinimum = "AVX2, FMA and F16C";

#else

bool runs(Isa isa) { return isa == Isa::kNeon && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
bool is_intel() { return false; }
bool is_zen4() { return false; }

constexpr std::string_view kMinimum = "NEON with dot products";

#endif

// Intel's cores take longer over a bf16 dot product than over the two FMAs that it replaces.
bool is_worthwhile(Isa isa) { return isa != Isa::kAvx512Bf16 || !is_intel(); }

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
  // CPUID traps to the hypervisor in a virtual machine, so ask once.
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

bool streams_into_l2() { return is_intel() || is_zen4(); }

}  // namespace bitkiln::cpu
