// For the commands quantize and dequantize, which take the steps one by one, so that they can show
// progress and be interrupted. A conversion refers to its checkpoint.

#include <memory>

#include "api/boundary.hpp"
#include "api/checkpoint_handle.hpp"
#include "formats/writers/conversion.hpp"
#include "quantize/quantization.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

struct bitkiln_conversion {
  const Checkpoint* source;
  Conversion plan;
  std::unique_ptr<SafetensorsWriter> file;
};

BITKILN_PRIVATE bitkiln_status bitkiln_private_plan_quantization(
    const bitkiln_checkpoint* checkpoint, const char* settings, bitkiln_conversion** conversion) {
  return guard([&] {
    const Json parsed = parse_json_object(settings, "the settings of rounding");
    const Checkpoint& source = checkpoint->value;
    *conversion = new bitkiln_conversion{
        &source, plan_quantization(source, scheme_from(parsed), LayerRules(parsed)), nullptr};
  });
}

// `dtype` is a name, or null for the model's own. `shapes` is LayerShapes as a JSON object.
BITKILN_PRIVATE bitkiln_status
bitkiln_private_plan_dequantization(const bitkiln_checkpoint* checkpoint, const char* dtype,
                                    const char* shapes, bitkiln_conversion** conversion) {
  return guard([&] {
    const std::optional<DType> type = dtype == nullptr ? std::nullopt : dtype_named(dtype);
    LayerShapes known;
    for_each_json_member(shapes, "the layers' shapes", {}, [&](const Json& shape) {
      for (const Json& side : shape.items) known[shape.key].push_back(side.integer().value_or(0));
    });
    const Checkpoint& source = checkpoint->value;
    *conversion =
        new bitkiln_conversion{&source, plan_dequantization(source, type, known), nullptr};
  });
}

BITKILN_PRIVATE bitkiln_status
bitkiln_private_conversion_describe(const bitkiln_conversion* conversion, const char** json) {
  return guard([&] {
    const Conversion& plan = conversion->plan;
    Json steps = Json::array({});
    for (const Conversion::Step& step : plan.steps) steps.items.push_back(Json::number(step.bytes));
    Json skipped = Json::array({});
    for (const std::string& name : plan.skipped_modules)
      skipped.items.push_back(Json::string(name));
    Json facts = Json::object();
    facts.add("step_bytes", steps);
    facts.add("converted", Json::number(plan.converted_modules));
    facts.add("skipped", skipped);
    facts.add("config", plan.model_config.value_or(Json{}));
    facts.add("quantization_config", plan.quantization_config.value_or(Json{}));
    return_text(facts.dump(), json);
  });
}

// The first step creates the file, and the last completes it.
BITKILN_PRIVATE bitkiln_status bitkiln_private_conversion_step(bitkiln_conversion* conversion,
                                                               const char* path, int64_t step) {
  return guard([&] {
    const Conversion& plan = conversion->plan;
    if (!conversion->file)
      conversion->file = std::make_unique<SafetensorsWriter>(path, plan.outlines);
    plan.steps.at(step).run(*conversion->file, own_threads());
    if (step + 1 < std::ssize(plan.steps)) return;
    for (const auto& [name, tensor] : conversion->source->tensors()) tensor.check_unchanged();
    conversion->file->finish();
  });
}

BITKILN_PRIVATE void bitkiln_private_conversion_free(bitkiln_conversion* conversion) {
  delete conversion;
}
