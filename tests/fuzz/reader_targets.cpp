#include <algorithm>
#include <array>
#include <memory>

#include "fuzz/targets.hpp"
#include "support/vectors.hpp"

// Mutating a file's bytes would seldom get past its header. So an input is one byte that picks a
// golden vector, and then edits to its tensors and config.
namespace bitkiln::testing {
namespace {

constexpr size_t kEditBytes = 6;
constexpr int kMostRank = 4;
constexpr int kDTypes = static_cast<int>(DType::kE2M1Pair) + 1;
enum EditKind : uint8_t {
  kResize,
  kSetRank,
  kSetType,
  kSetEntry,
  kFill,
  kErase,
  kCopy,
  kSetNumber
};
constexpr std::array kSpareNames{"bias",
                                 "g_idx",
                                 "q_perm",
                                 "s_group",
                                 "mcg",
                                 "mul1",
                                 "weight_zero_point",
                                 "weight_g_idx",
                                 "zeros",
                                 "weight_scale",
                                 "weight_scale_inv",
                                 "weight_scale_2"};

struct Edit {
  int kind;
  int tensor;
  int place;
  int value;

  explicit Edit(std::string_view bytes)
      : kind(at(bytes, 0)),
        tensor(at(bytes, 1)),
        place(at(bytes, 2) + 256 * at(bytes, 3)),
        value(at(bytes, 4) + 256 * at(bytes, 5)) {}

  static int at(std::string_view bytes, size_t i) { return static_cast<uint8_t>(bytes[i]); }
};

// Repeats the bytes that it has.
void reshape(Tensor& tensor, DType dtype, const Shape& shape) {
  double size = 1;
  for (const int64_t length : shape) size *= static_cast<double>(length);
  if (size > kMostFuzzedElements) return;
  Tensor edited = Tensor::zeros(dtype, shape);
  const int64_t had = tensor.bytes();
  for (int64_t at = 0; had > 0 && at < edited.bytes(); at += had)
    std::copy_n(tensor.data(), std::min(had, edited.bytes() - at), edited.mutable_data() + at);
  tensor = edited;
}

// Each tensor's axis that a bit of edit.place picks grows or shrinks alike, so they may still
// agree.
void scale_together(TensorMap& tensors, const Edit& edit) {
  const int times = edit.value % 256;
  const int over = 1 + edit.value / 256;
  int choices = edit.place;
  for (auto& [name, tensor] : tensors) {
    Shape shape = tensor.shape();
    const size_t axis = choices % 4;
    choices /= 4;
    if (axis >= shape.size()) continue;
    shape[axis] = (shape[axis] * times + over - 1) / over;
    reshape(tensor, tensor.dtype(), shape);
  }
}

void overwrite(Tensor& tensor, int64_t first, int64_t count, int value) {
  tensor = tensor.clone();
  for (int64_t i = first; i < std::min(first + count, tensor.bytes()); ++i)
    tensor.mutable_data<uint8_t>()[i] = value >> 8 * (i % 2);
}

void replace_a_number(std::string& config, const Edit& edit) {
  constexpr const char* kDigits = "-0123456789";
  const size_t first = config.find_first_of(kDigits, edit.place % config.size());
  if (first == std::string::npos) return;
  config.replace(first, config.find_first_not_of(kDigits, first) - first,
                 std::to_string(static_cast<int16_t>(edit.value)));
}

void apply(const Edit& edit, TensorMap& tensors, std::string& config) {
  if (tensors.empty()) return;
  const auto chosen = std::next(tensors.begin(), edit.tensor % std::ssize(tensors));
  Tensor& tensor = chosen->second;
  Shape shape = tensor.shape();
  switch (edit.kind % 10) {
    case kResize:
      if (!shape.empty()) shape[edit.place % shape.size()] = edit.value;
      return reshape(tensor, tensor.dtype(), shape);
    case kSetRank:
      shape.resize(edit.value % (kMostRank + 1), 1);
      return reshape(tensor, tensor.dtype(), shape);
    case kSetType:
      return reshape(tensor, DType(edit.value % kDTypes), shape);
    case kSetEntry:
      return overwrite(tensor, edit.place % (tensor.bytes() + 1), 2, edit.value);
    case kFill:
      return overwrite(tensor, edit.place % (tensor.bytes() + 1), tensor.bytes(), edit.value);
    case kErase:
      return static_cast<void>(tensors.erase(chosen));
    case kCopy:
      return static_cast<void>(tensors[kSpareNames[edit.value % kSpareNames.size()]] = tensor);
    case kSetNumber:
      return replace_a_number(config, edit);
    default:
      return scale_together(tensors, edit);
  }
}

// Each tensor of each vector in turn, with every rank and every type, with an axis of 0 or 1, and
// missing. A timed search may not reach them all.
std::vector<std::string> structural_edits(const std::vector<std::string>& names) {
  std::vector<std::string> inputs;
  for (size_t pick = 0; pick < names.size(); ++pick) {
    const size_t tensors = load_layer_vector(names[pick]).tensors.size();
    for (size_t tensor = 0; tensor < tensors; ++tensor) {
      const auto add = [&](int kind, int place, int value) {
        inputs.push_back({static_cast<char>(pick), static_cast<char>(kind),
                          static_cast<char>(tensor), static_cast<char>(place), 0,
                          static_cast<char>(value), 0});
      };
      for (int axis = 0; axis < kMostRank; ++axis) {
        for (const int length : {0, 1}) add(kResize, axis, length);
      }
      for (int rank = 0; rank <= kMostRank; ++rank) add(kSetRank, 0, rank);
      for (int type = 0; type < kDTypes; ++type) add(kSetType, 0, type);
      add(kErase, 0, 0);
    }
  }
  return inputs;
}

FuzzTarget reader_target(const char* name, std::initializer_list<const char*> prefixes) {
  std::vector<std::string> names;
  for (const std::string& vector : layer_vectors()) {
    if (std::ranges::any_of(prefixes, [&](const char* each) { return vector.starts_with(each); }))
      names.push_back(vector);
  }
  const auto seeds = [count = names.size()] {
    std::vector<std::string> picks;
    for (size_t i = 0; i < count; ++i) picks.emplace_back(1, static_cast<char>(i));
    return picks;
  };
  const auto loaded = std::make_shared<std::vector<LayerVector>>();
  const auto accepts = [names, loaded](std::string_view bytes) {
    while (loaded->size() < names.size())
      loaded->push_back(load_layer_vector(names[loaded->size()]));
    if (bytes.empty()) return false;
    const LayerVector& vector = loaded->at(Edit::at(bytes, 0) % names.size());
    TensorMap tensors = vector.tensors;
    std::string config = vector.config;
    for (bytes.remove_prefix(1); bytes.size() >= kEditBytes; bytes.remove_prefix(kEditBytes))
      apply(Edit(bytes), tensors, config);
    return reads_a_usable_weight(
        [&] { return read_weight(tensors, Config::parse(config), "layer", one_thread()); });
  };
  return {name, seeds, accepts, [names] { return structural_edits(names); }};
}

}  // namespace

std::vector<FuzzTarget> reader_targets() {
  return {reader_target("awq_gemm", {"awq/gemm"}),
          reader_target("awq_gemv", {"awq/gemv", "awq/llm"}),
          reader_target("bitsandbytes", {"bitsandbytes/"}),
          reader_target("compressed_tensors", {"compressed-tensors/"}),
          reader_target("exl2", {"exl2/"}),
          reader_target("exl3", {"exl3-cpu/", "exl3-half/"}),
          reader_target("fp4", {"fp4/"}),
          reader_target("fp8", {"fp8/"}),
          reader_target("ggml", {"gguf/"}),
          reader_target("gptq", {"gptq/"}),
          reader_target("mlx", {"mlx/"}),
          reader_target("modelopt", {"modelopt/"}),
          reader_target("quark", {"quark/"}),
          reader_target("paroquant", {"paroquant/"}),
          reader_target("qqq", {"qqq/"})};
}

}  // namespace bitkiln::testing
