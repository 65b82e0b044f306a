#include "gptqmodel/operators/foreign_call.hpp"

// Written from how GPTQModel's Python calls these operators.
namespace bitkiln::torch_ops::gptqmodel {
namespace {

void prepack(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const TorchTensor words = TorchTensor::take(stack[0]);
  const TorchTensor perm = TorchTensor::take_optional(stack[1]);
  Foreign matrix(to<int64_t>(stack[2]), to<int64_t>(stack[3]), words.device());
  matrix.set_gptq_codes(words, to<int64_t>(stack[4]), "b_q_weight");
  stack[0] = matrix.prepack(perm).release();
}

// Seven arguments: b_packed, group_scales, group_zps, num_bits, group_size, size_k and size_n.
struct Packed {
  TorchTensor words;
  TorchTensor scales;
  TorchTensor offsets;
  Foreign matrix;

  explicit Packed(const StableIValue* stack)
      : words(TorchTensor::take(stack[0])),
        scales(TorchTensor::take(stack[1])),
        offsets(TorchTensor::take_optional(stack[2])),
        matrix(to<int64_t>(stack[5]), to<int64_t>(stack[6]), words.device()) {
    const auto bits = to<int64_t>(stack[3]);
    matrix.set_prepacked_codes(words, bits, bits == 4 ? 8 : 128, "b_packed");
    matrix.set_group_size(to<int64_t>(stack[4]));
    matrix.set_scales(scales, ChannelOrder::kPlain, "group_scales");
    if (is_given(offsets)) matrix.set_offsets(offsets, "group_zps");
  }
};

void multiply(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor a = TorchTensor::take(stack[0]);
  stack[0] = Packed(stack + 1).matrix.multiply(a, "a").release();
}

void dequant_dense(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const Packed packed(stack);
  const bool transposed = to<bool>(stack[7]);
  const std::array shape{to<int64_t>(stack[transposed ? 6 : 5]),
                         to<int64_t>(stack[transposed ? 5 : 6])};
  TorchTensor dense = TorchTensor::empty(shape, packed.scales.dtype(), packed.words.device());
  packed.matrix.expand(dense.data(), dense.dtype(), transposed);
  stack[0] = dense.release();
}

void moe_mm(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  for (int i = 0; i < 6; ++i) TorchTensor::take(stack[i]);
  TorchTensor::take_optional(stack[6]);
  fail(
      "bitkiln has no swordfish_moe_mm, since nothing in GPTQModel calls it to show what it "
      "computes; use bitkiln.Experts");
}

const StandIn kSwordfish("swordfish", [] {
  define("gptqmodel_swordfish",
         {{"swordfish_prepack_B(Tensor b_q_weight, Tensor? perm, int size_k, int size_n, "
           "int num_bits) -> Tensor",
           prepack},
          {"swordfish_mm(Tensor a, Tensor b_packed, Tensor group_scales, Tensor? group_zps, "
           "int num_bits, int group_size, int size_k, int size_n) -> Tensor",
           multiply},
          {"swordfish_prefill_mm(Tensor a, Tensor b_packed, Tensor group_scales, "
           "Tensor? group_zps, int num_bits, int group_size, int size_k, int size_n) -> Tensor",
           multiply},
          {"swordfish_dequant_dense(Tensor b_packed, Tensor group_scales, Tensor? group_zps, "
           "int num_bits, int group_size, int size_k, int size_n, bool transpose) -> Tensor",
           dequant_dense},
          {"swordfish_moe_mm(Tensor a, Tensor b_packed, Tensor group_scales, "
           "Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_post_padded, "
           "Tensor? topk_weights, int moe_block_size, int top_k, bool mul_topk_weights, "
           "int num_bits, int group_size, int size_k, int size_n) -> Tensor",
           moe_mm}});
});

}  // namespace
}  // namespace bitkiln::torch_ops::gptqmodel
