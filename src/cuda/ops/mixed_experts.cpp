// Experts that differ in format. Each stack multiplies its own routes, into their rows of one y.

#include "cuda/ops/launcher.hpp"

namespace bitkiln::cuda {

void launch(Launcher& launcher, const ops::MultiplyMixed& op) {
  const std::vector<ops::Matrix>& stacks = op.matrix.stacks;
  const auto routes = static_cast<int>(op.rows);
  int* stack_ids = launcher.scratch.stack_ids.take<int>(std::ssize(stacks) * op.rows);
  const PlaceArguments arguments{
      op.ids, reinterpret_cast<const i64*>(op.matrix.places), stack_ids,
      routes, static_cast<int>(op.matrix.places_stride()),    launcher.target.overlaps};
  launcher.launch("place_routes", "",
                  {.blocks_x = pieces(routes, kPlaceThreads),
                   .blocks_y = static_cast<int>(stacks.size()),
                   .threads = kPlaceThreads},
                  &arguments);

  // Without known routes, every kernel waits for the one before, even if it has no rows. So the
  // stacks can share a workspace, and the next operation need wait only for the last of them.
  for (int64_t i = 0; i < std::ssize(stacks); ++i) {
    const ops::Multiply multiply{stacks[i], op.x, op.y, op.rows, op.ids, op.routes_per_row};
    Routing routing;
    Call call = multiply.call(launcher.step.dtype, routing);
    routing.ids = stack_ids + i * op.rows;
    const LaunchSequence& sequence =
        launch_sequence_of(*stacks[i].backend, call.dtype, launcher.target);
    call.workspace = launcher.scratch.within_op.take<std::byte>(sequence.workspace_bytes(call));
    sequence.multiply(call, launcher.next_order(), {.keeps_unrouted = true});
  }
}

}  // namespace bitkiln::cuda
