#include "cuda/transforms/transform_source.hpp"

#include "base/text.hpp"

namespace bitkiln::cuda {
namespace {

std::string with_config(const std::string& definitions, const char* kernel) {
  return "#include \"cuda/kernels/transforms/config.hpp\"\n" +
         specialised(definitions, text("cuda/kernels/transforms/{}", kernel));
}

std::string literal(Real type) { return text("Real({})", static_cast<int>(type)); }

// A word for each 16 rows, each 32 columns and each lane, in that order. From the top down, either
// half has a set bit for each −1 of the lane's four entries of four tensor-core steps.
std::string outer_signs(int order, const OuterMatrix& outer) {
  if (order == 1) return "0";
  const std::span<const int8_t> matrix = hadamard_matrix(outer.family, order);
  const auto is_negative = [&](int row, int column) {
    return row < order && column < order &&
           matrix[outer.transposed ? column * order + row : row * order + column] < 0;
  };
  std::string words;
  for (int row = 0; row < aligned(order, kOuterWarpRows); row += 16) {
    for (int column = 0; column < order; column += 32) {
      for (int lane = 0; lane < kLanes; ++lane) {
        u32 word = 0;
        for (int i = 0; i < 16; ++i) {
          if (is_negative(row + lane / 4 + i % 2 * 8, column + lane % 4 + i / 2 * 4))
            word |= 0x80008000U >> i;
        }
        words += text("{}U,", word);
      }
    }
  }
  return words;
}

std::string definition_of(const RowRotation& rotation) {
  return text(
      "constexpr RowRotation kRotation{{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}};\n",
      literal(rotation.input), literal(rotation.output), literal(rotation.gradient),
      rotation.scaled, literal(rotation.scales), rotation.from_angles, literal(rotation.angles),
      rotation.group, rotation.rounds, rotation.by_matrix, rotation.strip, rotation.threads,
      rotation.most_tile_rows);
}

std::string label_of(const RowRotation& rotation) {
  return text("{} rounds of rotations in groups of {}", rotation.rounds, rotation.group);
}

}  // namespace

KernelSource transform_source(const RowTransform& steps, const OuterMatrix& outer) {
  const std::string definitions = text(
      "constexpr RowTransform kSteps{{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, "
      "{}}};\n"
      "__device__ const u32 kOuterSigns[] = {{{}}};\n",
      literal(steps.input), steps.scales_input, steps.normalises, steps.hadamard_block,
      steps.hadamard_outer, steps.rotation_group, steps.rotation_rounds, steps.gathered_slots,
      steps.rounds_to_int8, steps.scales_output, steps.adds_bias, literal(steps.output), steps.span,
      steps.threads, steps.runs, outer_signs(steps.hadamard_outer, outer));
  return {"bitkiln_transform", text("transform of {} entries", steps.span),
          with_config(definitions, "transform")};
}

KernelSource rotation_source(const RowRotation& rotation) {
  return {"bitkiln_rotate", label_of(rotation), with_config(definition_of(rotation), "rotate")};
}

KernelSource rotation_backward_source(const RowRotation& rotation) {
  return {"bitkiln_rotate_backward", "gradients of " + label_of(rotation),
          with_config(definition_of(rotation), "rotate_backward")};
}

KernelSource sum_source() { return {"bitkiln_sum_parts", "sum", with_config("", "sum_parts")}; }

}  // namespace bitkiln::cuda
