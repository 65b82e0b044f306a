#include "cuda/ops/fusion.hpp"

#include <algorithm>

#include "cuda/linear/backend.hpp"
#include "cuda/linear/dense.hpp"

namespace bitkiln::cuda {
namespace {

// More tokens share enough experts, and fill enough waves, to repay sorting their routes.
constexpr int64_t kMostUnsortedTokens = 2;

class Fuser {
 public:
  Fuser(const ops::Step& step, const Target& target) : step_(step) {
    for (const ops::Op& op : step.ops) {
      FusedOp& fused = ops_.emplace_back(FusedOp{op, {}});
      if (const auto* multiply = std::get_if<ops::Multiply>(&op)) {
        const ops::Matrix& matrix = multiply->matrix;
        const Backend& backend = matrix.backend != nullptr
                                     ? *matrix.backend
                                     : dense_backend(matrix.inputs, matrix.outputs);
        fused.sequence = &launch_sequence_of(backend, step.dtype, target);
      }
    }
    absorb_each<ops::ChooseExperts>();
    absorb_each<ops::Activate>();
    absorb_each<ops::AddAndNorm>();
    link_routed_products();
  }

  std::vector<FusedOp> take() { return std::move(ops_); }

 private:
  struct Change {
    size_t index;
    ops::Multiply multiply;
    Fusion fusion;
  };

  const ops::Multiply* multiply_at(size_t index) const {
    return index < ops_.size() ? std::get_if<ops::Multiply>(&ops_[index].op) : nullptr;
  }

  // Only an activation may stand between them, since that leaves the workspace alone.
  void link_routed_products() {
    for (size_t first = 0; first + 1 < ops_.size(); ++first) {
      const size_t second =
          first + (std::holds_alternative<ops::Activate>(ops_[first + 1].op) ? 2 : 1);
      const ops::Multiply* earlier = multiply_at(first);
      const ops::Multiply* later = multiply_at(second);
      if (earlier != nullptr && later != nullptr && later->ids != nullptr)
        ops_[second].repeats_routes = later->ids == earlier->ids;
    }
  }

  Change change_of(size_t index) const { return {index, *multiply_at(index), ops_[index].fusion}; }

  // The multiplications after `index` that pass the test, up to the end of that half of a block.
  template <class Test>
  std::vector<Change> following(size_t index, const Test& test) const {
    std::vector<Change> changes;
    while (++index < ops_.size() && !std::holds_alternative<ops::AddAndNorm>(ops_[index].op)) {
      if (multiply_at(index) != nullptr && test(*multiply_at(index)))
        changes.push_back(change_of(index));
    }
    return changes;
  }

  // Whether the rest of that half of a block has a MultiplyMixed. It takes no fusion, so it needs
  // the ids written out, and x with the norm's factor.
  bool precedes_mixed_experts(size_t index) const {
    while (++index < ops_.size() && !std::holds_alternative<ops::AddAndNorm>(ops_[index].op)) {
      if (std::holds_alternative<ops::MultiplyMixed>(ops_[index].op)) return true;
    }
    return false;
  }

  // Removes each such operation whose changes_for() all have kernels.
  template <class Op>
  void absorb_each() {
    const auto has_kernel = [&](const Change& change) {
      Routing routing;
      return ops_[change.index].sequence->can_fuse(change.multiply.call(step_.dtype, routing),
                                                   change.fusion);
    };
    for (size_t i = 1; i < ops_.size(); ++i) {
      const auto* op = std::get_if<Op>(&ops_[i].op);
      if (op == nullptr) continue;
      const std::vector<Change> changes = changes_for(*op, i);
      if (changes.empty() || !std::ranges::all_of(changes, has_kernel)) continue;
      for (const Change& change : changes) {
        ops_[change.index].op = change.multiply;
        ops_[change.index].fusion = change.fusion;
      }
      ops_.erase(ops_.begin() + static_cast<ptrdiff_t>(i--));
    }
  }

  std::vector<Change> changes_for(const ops::ChooseExperts& op, size_t index) const {
    if (step_.rows() > kMostUnsortedTokens || op.router.experts > kMostRankedExperts ||
        precedes_mixed_experts(index)) {
      return {};
    }
    std::vector<Change> changes =
        following(index, [&](const ops::Multiply& multiply) { return multiply.ids == op.ids; });
    for (Change& change : changes) {
      change.fusion.picked = {static_cast<const Half*>(op.router.logits),
                              static_cast<int>(op.router.top_k)};
    }
    return changes;
  }

  std::vector<Change> changes_for(const ops::Activate& op, size_t index) const {
    const ops::Multiply* before = multiply_at(index - 1);
    if (before == nullptr || before->y != op.gate.data || before->matrix.outputs != 2 * op.width)
      return {};
    Change change = change_of(index - 1);
    change.multiply.y = op.y;
    change.fusion.epilogue.activates = true;
    change.fusion.epilogue.alternates = op.step == 2;
    change.fusion.epilogue.activation = op.activation.kind;
    change.fusion.arguments.activation = {op.activation.alpha, op.activation.limit};
    return {change};
  }

  // x then lacks the norm's factor, so only bfloat16 has the range for it.
  std::vector<Change> changes_for(const ops::AddAndNorm& op, size_t index) const {
    const ops::Multiply* before = multiply_at(index - 1);
    if (before == nullptr || before->y != op.branch || before->ids != nullptr || op.branch_norm ||
        step_.tokens != 1 || step_.dtype != DType::kBF16 || op.width % (4 * kStripChannels) != 0 ||
        precedes_mixed_experts(index)) {
      return {};
    }
    std::vector<Change> changes =
        following(index, [&](const ops::Multiply& multiply) { return multiply.x.data == op.x; });
    for (Change& reader : changes) {
      reader.fusion.epilogue.scales_rows = true;
      reader.fusion.arguments.norm = {nullptr, static_cast<int>(op.width / kStripChannels),
                                      op.norm.epsilon};
    }
    Change& writer = changes.emplace_back(change_of(index - 1));
    writer.multiply.y = op.x;
    writer.fusion.epilogue.adds_residual = true;
    writer.fusion.arguments.residual = {op.residual,    nullptr,  op.norm.weight.data,
                                        op.norm.offset, op.scale, real_of(op.norm.weight.dtype)};
    return changes;
  }

  const ops::Step& step_;
  std::vector<FusedOp> ops_;
};

}  // namespace

std::vector<FusedOp> fuse(const ops::Step& step, const Target& target) {
  return Fuser(step, target).take();
}

void launch_multiply(Launcher& launcher, const FusedOp& multiply) {
  const auto& op = std::get<ops::Multiply>(multiply.op);
  Routing routing;
  Call call = op.call(launcher.step.dtype, routing);
  call.workspace =
      launcher.scratch.within_op.take<std::byte>(multiply.sequence->workspace_bytes(call));
  Fusion fusion = multiply.fusion;
  const int64_t strips = fusion.epilogue.adds_residual ? op.matrix.outputs / kStripChannels : 0;
  fusion.arguments.norm.squares = fusion.arguments.residual.squares =
      launcher.scratch.squares.take<float>(op.rows * strips);
  if (multiply.repeats_routes) fusion.known = launcher.known_routes;
  launcher.known_routes = multiply.sequence->multiply(call, launcher.next_order(), fusion);
}

}  // namespace bitkiln::cuda
