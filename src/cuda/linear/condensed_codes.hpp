#pragma once

#include <array>
#include <cstddef>

#include "cuda/kernels/codes/record.hpp"

// Converts a record's codes between the layout of 2-bit integers and the smaller ones that
// kernels/codes/condensed.cuh describes.
namespace bitkiln::cuda {

constexpr RecordFormat kTwoBitRecord{.bits = 2};
using TwoBitCodes = std::array<std::byte, kTwoBitRecord.code_bytes()>;

void condense_codes(const RecordFormat& format, const TwoBitCodes& codes, std::byte* record);
TwoBitCodes widen_codes(const RecordFormat& format, const std::byte* record);

}  // namespace bitkiln::cuda
