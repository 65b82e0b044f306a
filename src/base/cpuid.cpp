#include "base/cpuid.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace bitkiln {
namespace {

#if defined(__x86_64__)

// Zeros, if the CPU has no such leaf.
struct Leaf {
  explicit Leaf(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }

  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

constexpr bool has_all(unsigned word, unsigned bits) { return (word & bits) == bits; }

// XCR0 says which registers the operating system saves when it switches threads.
unsigned saved_registers() {
  unsigned low = 0;
  unsigned high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

X86Features ask_cpu() {
  constexpr unsigned kYmmState = 0x6;
  constexpr unsigned kZmmState = 0xE0;
  constexpr unsigned kTileState = 0x60000;
  constexpr unsigned kTilesBf16AndInt8 = 1U << 24 | 1U << 22 | 1U << 25;
  const Leaf vendor(0);
  const Leaf basic(1);
  const Leaf extended(7);
  const Leaf newest(7, 1);
  const unsigned saved = has_all(basic.ecx, bit_OSXSAVE) ? saved_registers() : 0;
  X86Features features{};
  features.avx2 = has_all(saved, kYmmState) && has_all(basic.ecx, bit_AVX | bit_FMA | bit_F16C) &&
                  has_all(extended.ebx, bit_AVX2);
  features.avx512 = features.avx2 && has_all(saved, kZmmState) &&
                    has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  features.avx_vnni = features.avx2 && has_all(newest.eax, 1U << 4);
  features.avx512_vnni = features.avx512 && has_all(extended.ecx, bit_AVX512VNNI);
  features.avx512_bf16 = features.avx512 && has_all(newest.eax, bit_AVX512BF16);
  features.amx = has_all(saved, kTileState) && has_all(extended.edx, kTilesBf16AndInt8);
  features.is_intel = vendor.ebx == signature_INTEL_ebx;
  features.is_amd = vendor.ebx == signature_AMD_ebx;
  const unsigned family = basic.eax >> 8 & 0xF;
  features.family = static_cast<int>(family == 0xF ? family + (basic.eax >> 20 & 0xFF) : family);
  return features;
}

#else

X86Features ask_cpu() { return {}; }

#endif

}  // namespace

const X86Features& x86_features() {
  // CPUID traps to the hypervisor in a virtual machine, so ask once.
  static const X86Features features = ask_cpu();
  return features;
}

}  // namespace bitkiln
