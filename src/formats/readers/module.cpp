#include "formats/readers/module.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"

namespace bitkiln {
namespace {

std::string list_of(DTypes dtypes) {
  std::string list;
  for (const DType dtype : dtypes) list += text("{}{}", list.empty() ? "" : " or ", name_of(dtype));
  return list;
}

}  // namespace

bool has_type(const Tensor& tensor, DTypes dtypes) {
  return std::ranges::find(dtypes, tensor.dtype()) != dtypes.end();
}

const Tensor& Module::outline(std::string_view name) const {
  if (const auto found = tensors.find(name); found != tensors.end()) return found->second.outline;
  std::string present;
  for (const auto& [other, tensor] : tensors) {
    if (present.size() < 200) present += (present.empty() ? "" : ", ") + other;
  }
  refuse("the tensor {} is missing, which the config's method, {}, needs; there is {}", name,
         settings.method, present.empty() ? "none" : "only " + present);
}

const Tensor& Module::outline(std::string_view name, DTypes dtypes, size_t rank) const {
  const Tensor& tensor = outline(name);
  if (!has_type(tensor, dtypes) || tensor.shape().size() != rank) {
    refuse("{} is {}; expected {} with {} dimension{}", name, tensor.describe(), list_of(dtypes),
           rank, rank == 1 ? "" : "s");
  }
  for (const int64_t extent : tensor.shape()) {
    if (extent < 1 || extent > 2 * kMaxFeatures) {
      refuse("{} is {}; a layer has 1 to {} inputs and outputs", name, tensor.describe(),
             kMaxFeatures);
    }
  }
  return tensor;
}

void Module::expect(std::string_view name, DTypes dtypes, const Shape& shape,
                    std::string_view reason) const {
  const Tensor& tensor = outline(name);
  if (has_type(tensor, dtypes) && tensor.shape() == shape) return;
  refuse("{} is {}; expected {} {}{}{}", name, tensor.describe(), list_of(dtypes), describe(shape),
         reason.empty() ? "" : " for ", reason);
}

void Module::expect_one_element(std::string_view name, DTypes dtypes) const {
  const Tensor& tensor = outline(name);
  if (has_type(tensor, dtypes) && tensor.size() == 1) return;
  refuse("{} is {}; expected one element of {}", name, tensor.describe(), list_of(dtypes));
}

Tensor Module::load(std::string_view name) const {
  outline(name);
  return tensors.find(name)->second.load();
}

ModuleSummary summary_of(std::string format, double bits, int64_t group_size, int64_t channels,
                         int64_t columns) {
  if (std::min(channels, columns) < 1 || std::max(channels, columns) > kMaxFeatures) {
    refuse("the layer would have {} inputs and {} outputs, outside the limits of 1 to {}", columns,
           channels, kMaxFeatures);
  }
  return {std::move(format), bits, group_size, columns, channels};
}

int four_bits(const Module& module) {
  const Settings& settings = module.settings;
  if (settings.bits != 4) {
    refuse("{} has 4 bits, but the config says {}", settings.method, settings.bits);
  }
  return 4;
}

int64_t count_groups(int64_t columns, int64_t group_size) {
  return group_size < 0 ? 1 : ceil_div(columns, group_size);
}

std::string describe_layout(const ModuleSummary& summary) {
  return text("{} bits, {} inputs in {} and {} outputs", summary.bits, summary.in_features,
              summary.group_size < 0 ? "one group" : text("groups of {}", summary.group_size),
              summary.out_features);
}

Weight blank_weight(const ModuleSummary& summary, Element element) {
  const int64_t columns = summary.in_features;
  Weight weight;
  weight.in_features = columns;
  weight.out_features = summary.out_features;
  const int bits = is_condensed(element) ? traits_of(element).bits : static_cast<int>(summary.bits);
  weight.codes = {element, summary.out_features, {{columns, bits}}, {}};
  weight.groups = count_groups(columns, summary.group_size);
  weight.group_of =
      consecutive_groups(columns, summary.group_size < 0 ? columns : summary.group_size);
  return weight;
}

Tensor read_group_index(const Module& module, std::string_view name, int64_t groups) {
  const Tensor stored = module.load(name);
  Tensor group_of = Tensor::zeros(DType::kI32, stored.shape());
  for (int64_t i = 0, count = stored.size(); i < count; ++i) {
    const int64_t group = stored.integer_at(i);
    if (group < 0 || group >= groups) {
      refuse("{}[{}] is {}, outside the {} groups (0 to {})", name, i, group, groups, groups - 1);
    }
    group_of.mutable_data<int32_t>()[i] = static_cast<int32_t>(group);
  }
  return group_of;
}

std::string_view only_one_of(const Module& module, std::initializer_list<std::string_view> names) {
  std::string_view found;
  for (const std::string_view name : names) {
    if (!module.has(name)) continue;
    if (!found.empty()) refuse("there are both {} and {}, and only one can be meant", found, name);
    found = name;
  }
  return found.empty() ? *std::prev(names.end()) : found;
}

void expect_groups_in_order(const Module& module, std::string_view index, int64_t groups) {
  if (!module.settings.scattered_groups || groups == 1) return;
  refuse("the config says act-order, but there is no {} to tell which group each input is in",
         index);
}

Tensor load_scales(const Module& module, std::string_view name) {
  const Tensor scales = module.load(name);
  return scales.dtype() == DType::kU8 ? scales.reinterpret(DType::kE8M0, scales.shape()) : scales;
}

ScaleTable single_scale(const Tensor& scale, int64_t channels) {
  return {scale.reinterpret(scale.dtype(), {1, 1}), channels};
}

void expect_symmetric(const Weight& weight, std::string_view tensor, std::string_view advice) {
  const int middle = 1 << (weight.codes.runs.front().bits - 1);
  const auto* begin = weight.zero_points.data<uint8_t>();
  const auto* end = begin + weight.zero_points.size();
  const auto* wrong = std::find_if(begin, end, [&](int zero) { return zero != middle; });
  if (wrong == end) return;
  refuse(
      "{} gives the zero point {} for output {} in group {}, but the config says symmetric, "
      "which means {}; {}",
      tensor, *wrong, (wrong - begin) / weight.groups, (wrong - begin) % weight.groups, middle,
      advice);
}

Element element_of(DType dtype) {
  for (const Element element : {Element::kE5M2, Element::kE4M3Fnuz, Element::kE5M2Fnuz}) {
    if (minifloat_type(element) == dtype) return element;
  }
  return Element::kE4M3;
}

}  // namespace bitkiln
