#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace bitkiln::cpu {

// The instruction sets that kernels are built for.
enum class Isa : uint8_t { kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kAvx512Bf16, kAmx, kNeon };

// As BITKILN_CPU_ISA spells it: "avx2", "avx512_vnni", ...
std::string_view name_of(Isa isa);

// Those of this architecture, and those of them that this CPU runs. The widest come last.
std::vector<Isa> built_isas();
std::vector<Isa> supported_isas();

// The one that BITKILN_CPU_ISA names, or else the fastest. Throws an Error if the name is unknown,
// or if this CPU lacks it or has none at all.
Isa chosen_isa();

// Whether weights are best prefetched no further than the second-level cache. Intel's first has too
// few slots for lines that wait on memory, and Zen 4 gains up to a fifth. On another of AMD's
// cores, stopping short cost a tenth.
bool streams_into_l2();

}  // namespace bitkiln::cpu
