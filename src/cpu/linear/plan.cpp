#include "cpu/linear/plan.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "cpu/linear/fine_quads.hpp"
#include "cpu/runtime/workers.hpp"

namespace bitkiln::cpu {
namespace {

constexpr int64_t kMaxBatchRows = 512;
constexpr int64_t kMaxBatchBytes = 24 << 20;  // malloc keeps up to 32 MiB mapped between calls
constexpr int64_t kMaxBlockRows = 256;        // decoding then costs about 2% of the products

// A block's sums, or the part of x that it reuses, can count on this much second-level cache.
int64_t cached_bytes() {
  static const int64_t bytes =
      std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE) / 3, 256 << 10, 1 << 20);
  return bytes;
}

// Less work than this, in products of one row, is done sooner than another thread can join in.
constexpr int64_t kWorkPerThread = 1 << 17;

std::optional<Method> method_of(const Engine* engine, const MatrixFormat& format) {
  if (engine == nullptr) return std::nullopt;
  Method method{engine, {}};
  // Condensed codes reach the kernels as plain integers.
  const Element element = is_condensed(format.element) ? Element::kInteger : format.element;
  for (const Segment& segment : format.segments) {
    const bool off_centre =
        element == Element::kInteger && !format.has_offsets &&
        (format.has_zero_points || segment.zero_point != 1 << (segment.bits - 1));
    method.kernels.push_back(
        engine->kernel_for({element, segment.bits, format.rounds_to_int8, segment.unit, off_centre,
                            format.has_table_of_bytes()}));
    if (method.kernels.back().multiply == nullptr) return std::nullopt;
    if (method.kernels.back().multiply_row == nullptr) method.has_row_kernels = false;
  }
  return method;
}

bool splitting_pays(const Method& method, const MatrixFormat& format, int64_t rows) {
  if (rows == 1 && method.has_row_kernels) return true;
  const Engine::Splitting& limits = method.engine->splitting;
  return rows <= limits.most_rows && std::ranges::all_of(format.segments, [&](const Segment& each) {
           return each.unit >= limits.least_unit && each.bits <= limits.most_bits;
         });
}

}  // namespace

int64_t even_part(int64_t total, int64_t limit) {
  return ceil_div(total, ceil_div(total, std::max<int64_t>(limit, 1)));
}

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
  check_pairing(format, options.activations);
  const InputTransform& input = blueprint.outline.before;
  rounds = rounds_units || input.rounds_to_int8;
  keeps_bits = !rounds && !input.scales && !input.hadamard && !input.rotations;
  fp32 = method_of(format.is_ragged() ? kernels.ragged : kernels.fp32, format);
  if (format.is_ragged()) return;
  bf16 = method_of(kernels.bf16, format);
  int8 = method_of(kernels.int8, format);
}

Route Layer::whole_route(int64_t rows, DType dtype) const {
  // Codes that an engine decodes only into a buffer take it longer than a few rows can repay.
  const auto pays = [&](const Method& method) {
    constexpr int64_t kRowsToRepay = 4;
    return method.kernels.front().fused_rows > 0 ||
           (rows >= kRowsToRepay && !options.batch_invariant);
  };
  if (int8 && rounds && pays(*int8)) return {&*int8};
  if (bf16 && !rounds && pays(*bf16)) {
    // Each part takes 8 bits of the significand.
    const int parts = !keeps_bits || dtype == DType::kF32 ? 3 : (dtype == DType::kF16 ? 2 : 1);
    if (parts == 1 || splitting_pays(*bf16, layout.format(), rows)) return {&*bf16, parts};
  }
  return {&*fp32};
}

Route Layer::limb_route(int64_t rows, DType dtype) const {
  const bool fits = int8 && keeps_bits && dtype != DType::kF32 && !layout.format().rounds_to_int8;
  const bool pays = fits && splitting_pays(*int8, layout.format(), rows) &&
                    whole_route(rows, dtype).method == &*fp32;
  return pays && !options.batch_invariant ? Route{&*int8, kLimbs} : Route{};
}

Plan::Plan(const Layer& layer, int64_t rows, DType dtype, int threads)
    : whole{layer.whole_route(rows, dtype)}, limbs{layer.limb_route(rows, dtype)} {
  const Layout& layout = layer.layout;
  const int64_t spans = std::ssize(layout.spans());
  const int64_t panels = layout.panels();
  const int64_t cell_bytes = spans * whole.parts * whole.method->row_cells() * 4;
  const int64_t term_bytes = spans * kSpanUnits * int64_t{sizeof(UnitTerms)};
  const int64_t product_bytes = layer.after ? panels * kPanel * 4 : 0;
  const int64_t row_bytes = cell_bytes + whole.parts * term_bytes + product_bytes;
  batch_rows = even_part(rows, std::min(kMaxBatchRows, kMaxBatchBytes / row_bytes));

  const int64_t work = layer.slots * panels * kPanel * ceil_div(batch_rows, 2);
  workers = static_cast<int>(std::clamp<int64_t>(work / kWorkPerThread, 1, std::max(threads, 1)));

  // Blocks shrink until there are a few for each worker, so that all end at about the same time.
  constexpr int64_t kBlocksPerWorker = 4;
  constexpr int64_t kLeastSplitRows = 24;
  const int64_t wanted = workers == 1 ? 1 : workers * kBlocksPerWorker;
  const int64_t split_rows = std::max(batch_rows / ceil_div(wanted, panels), kLeastSplitRows);
  block_rows = even_part(batch_rows, std::min(kMaxBlockRows / whole.parts, split_rows));
  const int64_t longest_run =
      ceil_div(panels * ceil_div(batch_rows, block_rows), shares_among(workers));
  const int64_t cached = cached_bytes();
  const int64_t sum_floats = block_rows * std::max(whole.parts, limbs.parts) * kPanel;
  x_stays_cached = limbs || block_rows * cell_bytes <= cached;
  block_panels = x_stays_cached ? 1 : std::min(longest_run, cached / (sum_floats * 4));

  row_floats = round_up(std::max({layer.columns, layer.slots, product_bytes / 4}), kPanel);
  scratch_bytes = 4 * std::max(2 * row_floats, block_panels * sum_floats);
  workspace_bytes = 0;
  const auto reserve = [&](int64_t bytes) {
    return std::exchange(workspace_bytes, workspace_bytes + round_up(bytes, 64));
  };
  for (Operands* operands : {&whole, &limbs}) {
    if (!*operands) continue;
    operands->cells = reserve((batch_rows * operands->parts * spans + kSpareRows) *
                              operands->method->row_cells() * 4);
    operands->terms = reserve(batch_rows * operands->parts * term_bytes);
  }
  unsplit = reserve(batch_rows * spans);
  fine_quads = reserve(limbs ? fine_quad_bytes(spans) : 0);
  row_factors = reserve(batch_rows * 4);
  products = reserve(batch_rows * product_bytes);
  scratch = reserve(workers * scratch_bytes);
}

}  // namespace bitkiln::cpu
