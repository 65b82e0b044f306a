#include <optional>
#include <string>
#include <vector>

#include "gptqmodel/operators/foreign_call.hpp"

namespace bitkiln::torch_ops::gptqmodel {
namespace {

using torch::headeronly::ScalarType;

// The planner chooses the kernel.
constexpr std::string_view kOnlySchedule = "auto";

// One packed weight serves every type of activations and scales.
void machete_prepack_b(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const TorchTensor words = TorchTensor::take(stack[0]);
  to<std::optional<ScalarType>>(stack[3]);
  const CodeType type(to<int64_t>(stack[2]), "b_type_id");
  Foreign matrix(extent(words, 0, "B") * codes_per_word(type.bits), extent(words, 1, "B"),
                 words.device());
  matrix.set_gptq_codes(words, type.bits, "B");
  stack[0] = matrix.prepack({}).release();
}

void machete_mm(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor a = TorchTensor::take(stack[0]);
  TorchTensor words = TorchTensor::take(stack[1]);
  const auto out_type = to<std::optional<ScalarType>>(stack[3]);
  TorchTensor scales = TorchTensor::take_optional(stack[4]);
  TorchTensor offsets = TorchTensor::take_optional(stack[5]);
  const auto group_size = to<std::optional<int64_t>>(stack[6]);
  const TorchTensor channel_scales = TorchTensor::take_optional(stack[7]);
  const TorchTensor token_scales = TorchTensor::take_optional(stack[8]);
  const auto schedule = to<std::optional<std::string>>(stack[9]);
  const CodeType type(to<int64_t>(stack[2]), "b_type_id");
  if (out_type &&
      *out_type != (a.dtype() == DType::kF16 ? ScalarType::Half : ScalarType::BFloat16)) {
    fail("out_type must be that of A, which is {}", a.describe());
  }
  if (channel_scales || token_scales) fail("Machete has no kernel for channel or token scales");
  if (schedule && *schedule != kOnlySchedule) {
    fail("there is no schedule '{}'; the only one is '{}'", *schedule, kOnlySchedule);
  }

  Foreign matrix(width(a, "A"), scales ? extent(scales, 1, "group_scales") : extent(words, 1, "B"),
                 words.device());
  matrix.set_prepacked_codes(words, type.bits, type.zero_point, "B");
  if (scales) {
    matrix.set_group_size(group_size.value_or(-1));
    matrix.set_scales(scales, ChannelOrder::kPlain, "group_scales");
  }
  if (is_given(offsets)) matrix.set_offsets(offsets, "group_zeros");
  stack[0] = matrix.multiply(a, "A").release();
}

void machete_supported_schedules(StableIValue* stack, uint64_t arguments, uint64_t /*results*/) {
  for (uint64_t i = 2; i < arguments; ++i) to<std::optional<ScalarType>>(stack[i]);
  const CodeType checked(to<int64_t>(stack[1]), "b_type_id");
  const auto a_type = to<ScalarType>(stack[0]);
  std::vector<std::string> schedules;
  if (a_type == ScalarType::Half || a_type == ScalarType::BFloat16) {
    schedules.emplace_back(kOnlySchedule);
  }
  stack[0] = from(schedules);
}

const StandIn kMachete("machete", [] {
  define("gptqmodel_machete",
         {{"machete_prepack_B(Tensor B, ScalarType a_type, int b_type_id, "
           "ScalarType? group_scales_type=None) -> Tensor",
           machete_prepack_b},
          {"machete_mm(Tensor A, Tensor B, int b_type_id, ScalarType? out_type=None, "
           "Tensor? group_scales=None, Tensor? group_zeros=None, int? group_size=None, "
           "Tensor? channel_scales=None, Tensor? token_scales=None, str? schedule=None) -> Tensor",
           machete_mm},
          {"machete_supported_schedules(ScalarType a_type, int b_type_id, "
           "ScalarType? group_scales_type=None, ScalarType? group_zeros_type=None, "
           "ScalarType? channel_scales_type=None, ScalarType? token_scales_type=None, "
           "ScalarType? out_type=None) -> str[]",
           machete_supported_schedules}});
});

}  // namespace
}  // namespace bitkiln::torch_ops::gptqmodel
