#include "base/error.hpp"
#include "cuda/ops/launcher.hpp"

namespace bitkiln::cuda {
namespace {

// A head's state must fit in the registers of one thread block.
constexpr int64_t kMostKeyDim = 256;
constexpr int64_t kMostValueDim = 256;
constexpr int64_t kMostStateEntries = 32768;
constexpr int64_t kMostTaps = 8;

DeltaRuleShape shape_of(const ops::DeltaRuleSettings& settings, int64_t tokens) {
  if (settings.key_dim % 32 != 0 || settings.value_dim % 16 != 0 ||
      settings.key_dim > kMostKeyDim || settings.value_dim > kMostValueDim ||
      settings.key_dim * settings.value_dim > kMostStateEntries || settings.taps > kMostTaps) {
    fail("on a GPU the delta rule has no kernel for keys of {}, values of {} and {} taps",
         settings.key_dim, settings.value_dim, settings.taps);
  }
  DeltaRuleShape shape{static_cast<int>(settings.key_dim), static_cast<int>(settings.value_dim),
                       static_cast<int>(settings.taps), 1};
  if (tokens > 1)
    shape.chunk = shape.channels() <= 2 * shape.threads() && shape.value_dim <= 128 ? 16 : 8;
  return shape;
}

}  // namespace

void launch(Launcher& launcher, const ops::DeltaRule& op) {
  const ops::DeltaRuleSettings& settings = op.settings;
  const DeltaRuleShape shape = shape_of(settings, launcher.step.tokens);
  const DeltaRuleArguments arguments{launcher.sequences(),
                                     columns_of(op.qkv),
                                     columns_of(op.z),
                                     columns_of(op.b),
                                     columns_of(op.a),
                                     static_cast<Half*>(op.cache.history),
                                     op.cache.state,
                                     static_cast<Half*>(op.y),
                                     settings.convolution.data,
                                     settings.a_log.data,
                                     settings.dt_bias.data,
                                     weights_of(settings.norm),
                                     static_cast<int>(settings.key_heads),
                                     static_cast<int>(settings.value_heads),
                                     real_of(settings.convolution.dtype),
                                     real_of(settings.a_log.dtype),
                                     real_of(settings.dt_bias.dtype),
                                     launcher.target.overlaps};
  launcher.launch(
      "delta_rule",
      text("constexpr DeltaRuleShape kRule{{{}, {}, {}, {}}};\n", shape.key_dim, shape.value_dim,
           shape.taps, shape.chunk),
      {.blocks_x = static_cast<int>(launcher.step.sequences.batch * settings.value_heads),
       .threads = shape.threads()},
      &arguments);
}

}  // namespace bitkiln::cuda
