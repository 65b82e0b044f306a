#pragma once

namespace bitkiln {

// What an x86 CPU has and its operating system has enabled. The compilers' __builtin_cpu_supports
// knows no feature of a vendor that it has not heard of, such as Hygon. On other CPUs, all is
// false.
struct X86Features {
  bool avx2;    // with FMA and F16C
  bool avx512;  // F, BW, DQ and VL, and the above
  bool avx_vnni;
  bool avx512_vnni;
  bool avx512_bf16;
  bool amx;  // tiles, bf16 and int8; a process must still ask Linux for them
  bool is_intel;
  bool is_amd;
  int family;
};

const X86Features& x86_features();

}  // namespace bitkiln
