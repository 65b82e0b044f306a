// The steps of rounding a model that Python puts together: choosing its layers, and calibration.

#include <algorithm>
#include <span>

#include "api/boundary.hpp"
#include "api/checkpoint_handle.hpp"
#include "cuda/quantize/column_solver.hpp"
#include "quantize/column_solver.hpp"
#include "quantize/layer_choice.hpp"
#include "quantize/round_to_nearest.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

namespace {

Json json_of(const LayerChoice& choice, const RoundingScheme& usual) {
  Json rounded = Json::object();
  for (const auto& [module, scheme] : choice.rounded) {
    rounded.add(module, Json::array({Json::number(scheme.bits), Json::number(scheme.group_size),
                                     Json::boolean(scheme.symmetric)}));
  }
  Json result = Json::object();
  result.add("rounded", std::move(rounded));
  for (const auto& [key, modules] :
       {std::pair("skipped", &choice.skipped), std::pair("odd_sized", &choice.odd_sized)}) {
    Json names = Json::array({});
    for (const std::string& module : *modules) names.items.push_back(Json::string(module));
    result.add(key, std::move(names));
  }
  result.add("config", choice.config(usual));
  return result;
}

// The tensors of one ColumnBlock, which must all be on one device.
class BlockTensors {
 public:
  explicit BlockTensors(bitkiln_device device) : device_(device) {}

  void* data(const bitkiln_tensor& tensor, const char* name, DType dtype,
             const Shape& shape) const {
    const Shape found = shape_of(tensor, name);
    if (dtype_of(tensor.dtype) != dtype || found != shape ||
        describe(tensor.device) != describe(device_)) {
      fail("{} is {} {} on {}, but must be {} {} on {}", name, name_of(dtype_of(tensor.dtype)),
           describe(found), describe(tensor.device), name_of(dtype), describe(shape),
           describe(device_));
    }
    check_aligned(tensor, name);
    return tensor.data;
  }

  FloatMatrix matrix(const bitkiln_tensor* given, const char* name, const Shape& shape) const {
    const bitkiln_tensor& tensor = required(given, name);
    auto* first = static_cast<float*>(data(tensor, name, DType::kF32, shape));
    if (tensor.strides == nullptr) return {first, shape[1], 1};
    return {first, tensor.strides[0], tensor.strides[1]};
  }

 private:
  bitkiln_device device_;
};

}  // namespace

// `layers` is a JSON object from names to [Candidate::Kind, outputs, inputs]. They are considered
// beside the modules of `checkpoint`, which may be null.
BITKILN_PRIVATE bitkiln_status bitkiln_private_choose_layers(const bitkiln_checkpoint* checkpoint,
                                                             const char* layers,
                                                             const char* settings,
                                                             const char** json) {
  return guard([&] {
    const Json parsed = parse_json_object(settings, "the settings of rounding");
    std::vector<Candidate> candidates;
    if (checkpoint != nullptr) candidates = candidates_of(checkpoint->value);
    for_each_json_member(layers, "the layers", {}, [&](const Json& layer) {
      const auto number = [&](size_t i) { return layer.items.at(i).integer().value_or(0); };
      candidates.push_back(
          {layer.key, static_cast<Candidate::Kind>(number(0)), number(1), number(2)});
    });
    const ModelFacts model =
        checkpoint != nullptr ? checkpoint->value.model() : ModelFacts::parse(parsed);
    const RoundingScheme usual = scheme_from(parsed);
    const LayerChoice choice = choose_layers(candidates, model, usual, LayerRules(parsed));
    return_text(json_of(choice, usual).dump(), json);
  });
}

// Fills `scales` and `zero_points`, which have an entry for each channel and group.
BITKILN_PRIVATE bitkiln_status bitkiln_private_choose_grids(const bitkiln_tensor* matrix,
                                                            const bitkiln_tensor* importance,
                                                            int32_t bits, int64_t group_size,
                                                            int32_t symmetric, float* scales,
                                                            uint8_t* zero_points) {
  return guard([&] {
    const Tensor factors = host_view(*importance, "the importance").to_float();
    const Grids grids = choose_grids(host_view(*matrix, "the weight"),
                                     std::span(factors.data<float>(), factors.size()),
                                     {bits, group_size, symmetric != 0}, own_threads());
    std::copy_n(grids.scales.to_float().data<float>(), grids.scales.size(), scales);
    std::copy_n(grids.zero_points.data<uint8_t>(), grids.zero_points.size(), zero_points);
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_weight_of_codes(const bitkiln_tensor* codes,
                                                               const bitkiln_tensor* scales,
                                                               const bitkiln_tensor* zero_points,
                                                               int32_t bits, int64_t group_size,
                                                               bitkiln_weight** weight) {
  return guard([&] {
    const Grids grids{host_view(*scales, "the scales").clone(),
                      host_view(*zero_points, "the zero points").clone()};
    return_weight(
        weight_of_codes(host_view(*codes, "the codes"), grids, {bits, group_size}, own_threads()),
        weight);
  });
}

// The tensors are those of ColumnBlock, with any strides. `losses` may be null.
BITKILN_PRIVATE bitkiln_status bitkiln_private_solve_columns(
    const bitkiln_tensor* work, const bitkiln_tensor* factor, const bitkiln_tensor* scales,
    const bitkiln_tensor* zeros, const bitkiln_tensor* group_of, const bitkiln_tensor* rounded,
    const bitkiln_tensor* errors, const bitkiln_tensor* losses, int32_t top_code, void* stream,
    const bitkiln_threads* threads) {
  return guard([&] {
    const Shape shape = shape_of(required(work, "work"), "work");
    if (shape.size() != 2 || shape[0] > kMaxFeatures || shape[1] > kMostBlockColumns) {
      fail("work is {}, but must be a matrix of at most {} rows and {} columns", describe(shape),
           kMaxFeatures, kMostBlockColumns);
    }
    if (top_code < 1 || top_code > 255) fail("the top code is {}; expected 1 to 255", top_code);
    const Shape table = shape_of(required(scales, "the scales"), "the scales");
    const int64_t groups = table.empty() ? 1 : std::min(table.front(), kMaxFeatures);
    if (!is_contiguous(required(group_of, "the groups"))) fail("the groups must be contiguous");
    const BlockTensors tensors(work->device);
    const ColumnBlock block{
        tensors.matrix(work, "work", shape),
        tensors.matrix(factor, "the factor", {shape[1], shape[1]}),
        tensors.matrix(scales, "the table of scales", {groups, shape[0]}),
        tensors.matrix(zeros, "the table of zero points", {groups, shape[0]}),
        static_cast<int*>(tensors.data(*group_of, "the list of groups", DType::kI32, {shape[1]})),
        tensors.matrix(rounded, "the output for rounded weights", shape),
        tensors.matrix(errors, "the output for errors", shape),
        losses != nullptr ? tensors.matrix(losses, "the output for losses", shape) : FloatMatrix{},
        static_cast<int>(shape[0]),
        static_cast<int>(shape[1]),
        static_cast<int>(groups),
        static_cast<float>(top_code)};
    if (work->device.type == BITKILN_CUDA) {
      cuda::solve_columns(block, {work->device.index, stream});
    } else {
      solve_columns(block, CallerThreads(threads));
    }
  });
}
