#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/simd/kernels.hpp"

// Converts one span of one panel to and from the layout that simd/codes/condensed.hpp describes.
namespace bitkiln::cpu {

constexpr int64_t two_bit_bytes(int64_t slots) { return slots * kPanel / 4; }
int64_t condensed_bytes(Element element, int slots);

void condense_span(Element element, int slots, const std::byte* plain, std::byte* condensed);
void widen_span(Element element, int slots, const std::byte* condensed, std::byte* plain);

}  // namespace bitkiln::cpu
