#include "cpu/linear/fine_quads.hpp"

#include <array>
#include <bit>

namespace bitkiln::cpu {
namespace {

// Of a span's 32 quads, on average. With more, it was timed faster to multiply every cell of the
// lowest limb. That costs most where units are short, since each limb of each unit is scaled.
constexpr int64_t kMostFineInLongUnits = 8;
constexpr int64_t kMostFineInShortUnits = 14;

constexpr int32_t kUnlisted = -1;

// The index of each span's first quad comes first, and then the quads.
int32_t* first_fine_quads(const Batch& batch) { return batch.at<int32_t>(batch.plan.fine_quads); }

FineQuad* all_fine_quads(const Batch& batch) {
  return reinterpret_cast<FineQuad*>(first_fine_quads(batch) + batch.layer.layout.spans().size());
}

uint32_t nonzero_cells(const uint32_t* cells, int count) {
  constexpr auto kBits = [] {
    std::array<uint32_t, kSpan / 4> bits{};
    for (size_t i = 0; i < bits.size(); ++i) bits[i] = 1U << i;
    return bits;
  }();
  uint32_t found = 0;
  for (int i = 0; i < count; ++i) found |= kBits[i] & -static_cast<uint32_t>(cells[i] != 0);
  return found;
}

}  // namespace

int64_t fine_quad_bytes(int64_t spans) {
  return 4 * spans + int64_t{sizeof(FineQuad)} * (kMostFineInShortUnits * spans + 1);
}

void list_fine_quads(const Batch& batch) {
  const std::vector<Span>& spans = batch.layer.layout.spans();
  const Plan::Operands& limbs = batch.plan.limbs;
  const int64_t most =
      std::ssize(spans) * (spans.front().unit > 32 ? kMostFineInLongUnits : kMostFineInShortUnits);
  int32_t* firsts = first_fine_quads(batch);
  FineQuad* list = all_fine_quads(batch);
  int32_t count = 0;
  for (int64_t index = 0; index < std::ssize(spans); ++index) {
    const Span& span = spans[index];
    const uint32_t* cells = batch.cells(limbs, index, 0);
    const UnitTerms* terms = batch.terms(limbs, index, 0);
    const float inverse = 1 / limbs.method->kernels[span.segment].factor;
    const int shift = std::countr_zero(static_cast<unsigned>(span.unit));
    uint32_t quads = batch.unsplit(index, 0) ? 0 : nonzero_cells(cells, span.slots / 4);
    for (firsts[index] = count; quads != 0; quads &= quads - 1) {
      if (count == most) {
        firsts[0] = kUnlisted;
        return;
      }
      const int quad = std::countr_zero(quads);
      const auto bytes = std::bit_cast<std::array<int8_t, 4>>(cells[quad]);
      const auto sum = static_cast<float>(bytes[0] + bytes[1] + bytes[2] + bytes[3]);
      list[count++] = {static_cast<uint32_t>(span.first_slot + int64_t{4} * quad),
                       cells[quad],
                       {sum * inverse, terms[4 * quad >> shift].scale}};
    }
  }
  list[count] = {UINT32_MAX, 0, {}};
}

const FineQuad* fine_quads_from(const Batch& batch, int64_t span) {
  const int32_t* firsts = first_fine_quads(batch);
  return firsts[0] == kUnlisted ? nullptr : all_fine_quads(batch) + firsts[span];
}

}  // namespace bitkiln::cpu
