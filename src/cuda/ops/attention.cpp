#include <algorithm>

#include "base/error.hpp"
#include "cuda/ops/launcher.hpp"

namespace bitkiln::cuda {
namespace {

constexpr int kMostGridRows = 65535;
// One thread block merges the splits, so more of them would only make that longer.
constexpr int kMostSplits = 64;

HeadShape shape_of(const ops::Attend& op) {
  const ops::AttentionSettings& settings = op.settings;
  if (settings.head_dim % kPieceEntries != 0 || settings.head_dim > kWidestHead) {
    fail("on a GPU the decoder takes heads that are multiples of {} up to {}, not {}",
         kPieceEntries, kWidestHead, settings.head_dim);
  }
  if (op.rotary.width % 4 != 0)
    fail("on a GPU the decoder rotates a multiple of 4 entries, not {}", op.rotary.width);
  if (!(settings.scale > 0)) fail("the attention's scale is {}, not positive", settings.scale);
  return {static_cast<int>(settings.head_dim),
          static_cast<int>(settings.heads / settings.key_heads), static_cast<int>(op.rotary.width),
          settings.soft_cap != 0, settings.gated};
}

AttentionArguments arguments_of(const Launcher& launcher, const ops::Attend& op) {
  const ops::AttentionSettings& settings = op.settings;
  AttentionArguments arguments{};
  arguments.sequences = launcher.sequences();
  arguments.queries = columns_of(op.queries);
  arguments.keys = columns_of(op.keys);
  arguments.values = columns_of(op.values);
  arguments.key_cache = static_cast<Half*>(op.cache.keys);
  arguments.value_cache = static_cast<Half*>(op.cache.values);
  arguments.y = static_cast<Half*>(op.y);
  arguments.rotary = op.rotary.data;
  arguments.rotary_batch_stride = op.rotary.batch_stride;
  arguments.rotary_slots = static_cast<int>(op.rotary.slots);
  arguments.sinks = settings.sinks.data;
  arguments.sink_type = real_of(settings.sinks.dtype);
  arguments.query_norm = weights_of(settings.query_norm);
  arguments.key_norm = weights_of(settings.key_norm);
  arguments.key_heads = static_cast<int>(settings.key_heads);
  arguments.capacity = static_cast<int>(op.cache.capacity);
  arguments.window = static_cast<int>(settings.window);
  arguments.scale = settings.scale;
  arguments.soft_cap = settings.soft_cap;
  arguments.overlaps = launcher.target.overlaps;
  return arguments;
}

int checked_grid_rows(int64_t rows) {
  if (rows > kMostGridRows) fail("attention needs {} rows of thread blocks, too many", rows);
  return static_cast<int>(rows);
}

}  // namespace

void launch(Launcher& launcher, const ops::Attend& op) {
  const HeadShape shape = shape_of(op);
  AttentionArguments arguments = arguments_of(launcher, op);
  const std::string constants =
      text("constexpr HeadShape kHeads{{{}, {}, {}, {}, {}}};\n", shape.head_dim, shape.group,
           shape.rotary_width, shape.caps_scores, shape.gated);
  const ops::Step& step = launcher.step;
  if (step.tokens == 1) {
    const int rows =
        checked_grid_rows(step.sequences.batch * op.settings.key_heads * shape.head_sets());
    const int splits = std::clamp(launcher.target.device.multiprocessors / rows, 1, kMostSplits);
    arguments.arrivals = launcher.scratch.arrivals.take<u32>(rows);
    arguments.partials = launcher.scratch.within_op.take<float>(
        splits == 1 ? 0 : rows * splits * shape.set_heads() * shape.partial_pitch());
    launcher.launch("attend_token", constants,
                    {splits, rows, HeadShape::kWarps * kLanes, shape.token_shared_bytes()},
                    &arguments);
    return;
  }
  arguments.rotated_queries =
      launcher.scratch.within_op.take<Half>(step.rows() * op.settings.heads * shape.head_dim);
  launcher.launch("append", constants,
                  {.blocks_x = static_cast<int>(step.rows()), .threads = kAppendWarps * kLanes},
                  &arguments);
  const bool wgmma = launcher.target.device.has_wgmma() && !launcher.target.portable;
  launcher.launch(wgmma ? "attend_prompt_wgmma" : "attend_prompt", constants,
                  {static_cast<int>(step.sequences.batch * op.settings.heads),
                   checked_grid_rows(ceil_div(step.tokens, shape.block_queries())),
                   HeadShape::kPromptWarps * kLanes, shape.prompt_shared_bytes(wgmma)},
                  &arguments);
}

}  // namespace bitkiln::cuda
