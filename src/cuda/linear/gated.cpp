#include "cuda/linear/gated.hpp"

#include "base/error.hpp"
#include "cuda/kernels/ops/config.hpp"

namespace bitkiln::cuda {
namespace {

Fusion fusion_of(const Gating& gating) {
  return {.epilogue = {.activates = true,
                       .alternates = gating.alternates,
                       .activation = gating.activation},
          .arguments = {.norm = {}, .residual = {}, .activation = gating.settings}};
}

LaunchOrder order_of(const Call& call, const Target& target) {
  return {call.context.stream, call.weights_settled && target.overlaps, target.overlaps};
}

KnownRoutes launch_gated(const Product& product, const Fusion& fusion, const Target& target) {
  const Call& call = product.call;
  const LaunchSequence& sequence = launch_sequence_of(product.backend, call.dtype, target);
  if (!sequence.can_fuse(call, fusion))
    fail("this layer cannot apply a gated activation: {}", sequence.explain(call));
  return sequence.multiply(call, order_of(call, target), fusion);
}

void launch_sum(const MixtureCall& mixture, const Target& target) {
  const Call& down = mixture.down.call;
  const auto width = static_cast<int>(mixture.width);
  const SumRoutesArguments arguments{
      static_cast<const Half*>(down.y), mixture.weights, static_cast<Half*>(mixture.y),
      static_cast<int>(mixture.top_k),  width,           target.overlaps};
  Kernel::of(sum_routes_source(real_of(down.dtype)), target.index)
      .launch({.blocks_x = static_cast<int>(down.rows / mixture.top_k),
               .blocks_y = pieces(width, kSumRoutesThreads * kPieceEntries),
               .threads = kSumRoutesThreads,
               .overlaps_previous = target.overlaps,
               .stream = down.context.stream},
              &arguments);
}

}  // namespace

bool can_gate(const Backend& backend, DType dtype, const Gating& gating, const Target& target) {
  return launch_sequence_of(backend, dtype, target).can_fuse({.dtype = dtype}, fusion_of(gating));
}

std::vector<KernelSource> gated_sources(const Backend& backend, DType dtype, const Gating& gating,
                                        bool routed, const Target& target) {
  std::vector<KernelSource> sources =
      launch_sequence_of(backend, dtype, target).sources(routed, fusion_of(gating).epilogue);
  if (routed) sources.push_back(sum_routes_source(real_of(dtype)));
  return sources;
}

void multiply_gated(const Product& product, const Gating& gating) {
  const Target target = target_for(product.call.context.device);
  const OnDevice on_device(target.index);
  launch_gated(product, fusion_of(gating), target);
}

void multiply_mixture(const MixtureCall& mixture) {
  const Call& down = mixture.down.call;
  if (mixture.width % kPieceEntries != 0 || !is_aligned(down.y, 16) || !is_aligned(mixture.y, 16))
    fail("a mixture's rows must be whole multiples of 16 bytes, unlike {} outputs", mixture.width);
  const Target target = target_for(down.context.device);
  const OnDevice on_device(target.index);
  const KnownRoutes known = launch_gated(mixture.gate_and_up, fusion_of(mixture.gating), target);
  launch_sequence_of(mixture.down.backend, down.dtype, target)
      .multiply(down, order_of(down, target), {.known = known});
  launch_sum(mixture, target);
}

}  // namespace bitkiln::cuda
