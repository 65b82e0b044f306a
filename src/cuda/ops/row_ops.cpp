// The operations that take each row by itself.

#include "base/error.hpp"
#include "cuda/linear/expansion.hpp"
#include "cuda/ops/launcher.hpp"

namespace bitkiln::cuda {
namespace {

int ranked_experts(const ops::Router& router) {
  if (router.experts > kMostRankedExperts)
    fail("on a GPU the decoder takes {} experts, not {}", kMostRankedExperts, router.experts);
  return static_cast<int>(router.experts);
}

bool has_whole_pieces(const ops::Columns& columns) {
  return is_aligned(columns.data, 16) && columns.stride % kPieceEntries == 0;
}

}  // namespace

void launch(Launcher& launcher, const ops::Embed& op) {
  const ops::Step& step = launcher.step;
  const PackedMatrix& matrix = matrix_of(*op.matrix.backend);
  const LookupCall call{op.matrix.weights, step.sequences.tokens, step.rows(), step.dtype, op.y};
  LookupArguments arguments = lookup_arguments(blueprint_in(*op.matrix.backend), matrix, call);
  arguments.lengths = step.sequences.lengths;
  arguments.slots = static_cast<int>(step.sequences.slots);
  arguments.step_tokens = static_cast<int>(step.tokens);
  arguments.overlaps = launcher.target.overlaps;
  launch_lookup(matrix, call, arguments, launcher.target.index, launcher.next_order().stream);
}

void launch(Launcher& launcher, const ops::AddAndNorm& op) {
  if (op.width % kPieceEntries != 0 || op.width > kWidestStream) {
    fail("on a GPU the decoder takes widths that are multiples of {} up to {}, not {}",
         kPieceEntries, kWidestStream, op.width);
  }
  const BranchSource source = op.vocabulary > 0             ? BranchSource::kEmbedding
                              : op.router.logits != nullptr ? BranchSource::kExperts
                                                            : BranchSource::kRows;
  const AddAndNormArguments arguments{launcher.sequences(),
                                      op.residual,
                                      static_cast<Half*>(op.x),
                                      static_cast<const Half*>(op.branch),
                                      static_cast<const Half*>(op.router.logits),
                                      static_cast<const Half*>(op.shared),
                                      static_cast<const Half*>(op.shared_gate),
                                      weights_of(op.branch_norm),
                                      weights_of(op.norm),
                                      op.scale,
                                      static_cast<int>(op.vocabulary),
                                      op.starts,
                                      op.router.renormalizes,
                                      launcher.target.overlaps};
  const std::string constants = text(
      "constexpr int kWidth = {}, kExperts = {}, kTopK = {};\n"
      "constexpr BranchSource kSource = BranchSource({});\n"
      "constexpr bool kNormsBranch = {};\n"
      "constexpr Real kNormType = Real({}), kBranchNormType = Real({});\n",
      op.width, std::max(1, ranked_experts(op.router)), std::max<int64_t>(1, op.router.top_k),
      static_cast<int>(source), static_cast<bool>(op.branch_norm),
      static_cast<int>(arguments.norm.type), static_cast<int>(arguments.branch_norm.type));
  launcher.launch("add_and_norm", constants,
                  {.blocks_x = static_cast<int>(launcher.step.rows()),
                   .threads = add_and_norm_threads(static_cast<int>(op.width))},
                  &arguments);
}

void launch(Launcher& launcher, const ops::Activate& op) {
  const auto width = static_cast<int>(op.width);
  const bool by_pieces = op.step == 1 && width % kPieceEntries == 0 && has_whole_pieces(op.gate) &&
                         has_whole_pieces(op.up);
  const ActivateArguments arguments{columns_of(op.gate),
                                    columns_of(op.up),
                                    static_cast<Half*>(op.y),
                                    {op.activation.alpha, op.activation.limit},
                                    width,
                                    static_cast<int>(op.step),
                                    launcher.target.overlaps};
  launcher.launch("activate",
                  text("constexpr Activation kActivation = Activation({});\n"
                       "constexpr bool kByPieces = {};\n",
                       static_cast<int>(op.activation.kind), by_pieces),
                  {.blocks_x = static_cast<int>(op.rows),
                   .blocks_y = pieces(width, kActivateThreads * (by_pieces ? kPieceEntries : 1)),
                   .threads = kActivateThreads},
                  &arguments);
}

void launch(Launcher& launcher, const ops::ChooseExperts& op) {
  const auto rows = static_cast<int>(launcher.step.rows());
  const ChooseArguments arguments{static_cast<const Half*>(op.router.logits), op.ids, rows,
                                  static_cast<int>(op.router.top_k), launcher.target.overlaps};
  launcher.launch(
      "choose_experts", text("constexpr int kExperts = {};\n", ranked_experts(op.router)),
      {.blocks_x = pieces(rows, kChooseWarps), .threads = kChooseWarps * kLanes}, &arguments);
}

void launch(Launcher& launcher, const ops::Advance& /*op*/) {
  const auto batch = static_cast<int>(launcher.step.sequences.batch);
  const AdvanceArguments arguments{launcher.sequences(), batch, launcher.target.overlaps};
  launcher.launch("advance", "",
                  {.blocks_x = pieces(batch, kAdvanceThreads), .threads = kAdvanceThreads},
                  &arguments);
}

}  // namespace bitkiln::cuda
