#include "cpu/plan.hpp"

#include <algorithm>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/error.hpp"

namespace bitkiln::cpu {
namespace {

constexpr int64_t kMaxBatchRows = 512;
constexpr int64_t kMaxBatchBytes = 24 << 20;  // malloc keeps up to 32 MiB mapped between calls
constexpr int64_t kMaxBlockRows = 256;        // decoding then costs about 2% of the products

// A block's sums, and the part of x that it reuses, each stay in a second-level cache of 512 KiB.
constexpr int64_t kCachedBytes = 256 << 10;

// Less work than this, in products of one row, is done sooner than another thread can join in.
constexpr int64_t kWorkPerThread = 1 << 17;

std::optional<Method> method_of(const Engine* engine, const MatrixFormat& format) {
  if (engine == nullptr) return std::nullopt;
  Method method{engine, {}};
  for (const Segment& segment : format.segments) {
    method.kernels.push_back(
        engine->kernel_for(format.element, segment.bits, format.rounds_to_int8));
    if (method.kernels.back().multiply == nullptr) return std::nullopt;
  }
  return method;
}

// The size of each of the fewest equal parts of `total` that are no larger than `limit`.
int64_t even_part(int64_t total, int64_t limit) {
  return ceil_div(total, ceil_div(total, std::max<int64_t>(limit, 1)));
}

}  // namespace

Layer::Layer(Blueprint lowered, const LayerOptions& layer_options, Isa isa)
    : blueprint(std::move(lowered)),
      options(layer_options),
      kernels(kernels_of(isa)),
      layout(blueprint.matrix),
      columns(blueprint.columns()),
      slots(blueprint.matrix.slots()),
      before(blueprint.outline.before.hadamard, HadamardFamily::kRotation),
      after(blueprint.outline.after.hadamard, HadamardFamily::kRotation),
      rounds_units(options.activations == Activations::kInt8 &&
                   !blueprint.outline.before.rounds_to_int8) {
  const MatrixFormat& format = blueprint.matrix;
  if (options.activations == Activations::kFp8) {
    fail(
        "activations=\"fp8\" needs a GPU; a CPU takes \"exact\" or, for integer weights, \"int8\"");
  }
  if (options.activations == Activations::kInt8 && format.element != Element::kInteger) {
    fail("activations=\"int8\" needs integer weights, and these are {}", name_of(format.element));
  }
  const InputTransform& input = blueprint.outline.before;
  rounds = rounds_units || input.rounds_to_int8;
  keeps_bits = !rounds && !input.scales && !input.hadamard && !input.rotations;
  fp32 = method_of(kernels.fp32, format);
  bf16 = method_of(kernels.bf16, format);
  int8 = method_of(kernels.int8, format);
}

const Method& Layer::method_for(int64_t rows, DType dtype) const {
  // Codes that an engine decodes only into a buffer take it longer than a few rows can repay.
  const auto pays = [&](const Method& method) {
    constexpr int64_t kRowsToRepay = 4;
    return method.kernels.front().fused_rows > 0 ||
           (rows >= kRowsToRepay && !options.batch_invariant);
  };
  if (int8 && rounds && pays(*int8)) return *int8;
  if (bf16 && keeps_bits && dtype == DType::kBF16 && pays(*bf16)) return *bf16;
  return *fp32;
}

bool Layer::splits(int64_t rows, DType dtype) const {
  const auto is_long = [&](const Segment& segment) {
    return segment.unit >= int8->engine->split_unit;
  };
  return int8 && rows <= int8->engine->split_rows && keeps_bits && dtype != DType::kF32 &&
         !options.batch_invariant && !layout.format().rounds_to_int8 &&
         &method_for(rows, dtype) == &*fp32 &&
         std::ranges::all_of(layout.format().segments, is_long);
}

Plan::Plan(const Layer& layer, int64_t rows, DType dtype, int threads)
    : whole{&layer.method_for(rows, dtype)} {
  if (layer.splits(rows, dtype)) limbs = {&*layer.int8, kLimbs};
  const Layout& layout = layer.layout;
  const int64_t spans = std::ssize(layout.spans());
  const int64_t panels = layout.panels();
  const int64_t cell_bytes = spans * whole.method->row_cells() * 4;
  const int64_t term_bytes = spans * kSpanUnits * int64_t{sizeof(UnitTerms)};
  const int64_t product_bytes = layer.after ? panels * kPanel * 4 : 0;
  const int64_t row_bytes = cell_bytes + term_bytes + product_bytes;
  batch_rows = even_part(rows, std::min(kMaxBatchRows, kMaxBatchBytes / row_bytes));

  const int64_t work = layer.slots * panels * kPanel * ceil_div(batch_rows, 2);
  workers = static_cast<int>(std::clamp<int64_t>(work / kWorkPerThread, 1, std::max(threads, 1)));

  // Blocks shrink until there are a few for each worker, so that all end at about the same time.
  constexpr int64_t kBlocksPerWorker = 4;
  constexpr int64_t kLeastSplitRows = 24;
  const int64_t wanted = workers == 1 ? 1 : workers * kBlocksPerWorker;
  const int64_t split_rows = std::max(batch_rows / ceil_div(wanted, panels), kLeastSplitRows);
  block_rows = even_part(batch_rows, std::min(kMaxBlockRows, split_rows));
  const int64_t share = std::max<int64_t>(panels * ceil_div(batch_rows, block_rows) / wanted, 1);
  const bool x_stays_cached = limbs.method != nullptr || block_rows * cell_bytes <= kCachedBytes;
  block_panels = x_stays_cached ? 1 : std::min(share, kCachedBytes / (block_rows * kPanel * 4));
  // A worker prefetches past the end of its claim, which is wasted unless that is long.
  claimed_blocks =
      x_stays_cached ? std::min(share, ceil_div(kCachedBytes, layout.panel_bytes())) : 1;

  row_floats = round_up(std::max({layer.columns, layer.slots, product_bytes / 4}), kPanel);
  scratch_bytes = 4 * std::max(2 * row_floats, block_rows * block_panels * kPanel * limbs.parts);
  workspace_bytes = 0;
  const auto reserve = [&](int64_t bytes) {
    return std::exchange(workspace_bytes, workspace_bytes + round_up(bytes, 64));
  };
  for (Operands* operands : {&whole, &limbs}) {
    if (operands->method == nullptr) continue;
    operands->cells =
        reserve(batch_rows * operands->parts * spans * operands->method->row_cells() * 4);
    operands->terms = reserve(batch_rows * operands->parts * term_bytes);
  }
  unsplit = reserve(batch_rows * spans);
  row_factors = reserve(batch_rows * 4);
  products = reserve(batch_rows * product_bytes);
  scratch = reserve(workers * scratch_bytes);
}

}  // namespace bitkiln::cpu
