#include "formats/containers/gguf.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <set>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "formats/config/pattern.hpp"
#include "weight/weight.hpp"

namespace bitkiln {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kStringType = 8;
constexpr uint32_t kArrayType = 9;
constexpr uint64_t kLongestKept = 1024;  // bytes of a string, or entries of an array
constexpr size_t kPartSuffix = std::string_view("-00001-of-00003.gguf").size();

// By the number of a value's type. Strings and arrays have none.
constexpr std::array<std::optional<DType>, 13> kScalarTypes{
    DType::kU8,   DType::kI8,   DType::kU16,  DType::kI16, DType::kU32, DType::kI32, DType::kF32,
    DType::kBool, std::nullopt, std::nullopt, DType::kU64, DType::kI64, DType::kF64};

class GgufHeader {
 public:
  explicit GgufHeader(std::string_view bytes) : bytes_(bytes) {}

  int64_t position() const { return static_cast<int64_t>(position_); }

  // What the next bytes belong to, for messages.
  void enter(std::string part) { part_ = std::move(part); }

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> pattern, Args&&... args) const {
    fail<FormatError>("{}: {}", part_, text(pattern, std::forward<Args>(args)...));
  }

  template <class T>
  T number() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  template <class T>
  int64_t at_most(std::string_view what, int64_t limit) {
    const T value = number<T>();
    if (value > static_cast<uint64_t>(limit)) {
      refuse("{} is {}, above the limit of {}", what, value, limit);
    }
    return static_cast<int64_t>(value);
  }

  // Names reach messages and other libraries, so they must be plain text.
  std::string name() {
    const std::string_view name = take(at_most<uint64_t>("the length of a name", kMaxNameBytes));
    if (!is_printable(name)) refuse("a name has a character that is not printable ASCII");
    return std::string(name);
  }

  Json value() {
    const auto type = number<uint32_t>();
    if (type == kArrayType) return array();
    if (type != kStringType) return scalar(scalar_type(type));
    const std::string_view words = take(number<uint64_t>());
    const bool is_kept = words.size() <= kLongestKept && is_printable(words);
    return Json::string(is_kept ? std::string(words) : text("({} bytes)", words.size()));
  }

 private:
  static bool is_printable(std::string_view words) {
    return std::ranges::all_of(words, [](char letter) { return letter >= ' ' && letter <= '~'; });
  }

  std::string_view take(uint64_t count) {
    if (count > bytes_.size() - position_) {
      refuse("the file ends after {} bytes, and {} more are needed; is the download complete?",
             bytes_.size(), count - (bytes_.size() - position_));
    }
    if (position_ + count > kMaxGgufHeaderBytes) {
      refuse("the header is above the limit of {} bytes", kMaxGgufHeaderBytes);
    }
    return bytes_.substr(std::exchange(position_, position_ + count), count);
  }

  DType scalar_type(uint32_t type) const {
    if (type == kArrayType) refuse("arrays of arrays are not supported");
    const std::optional<DType> dtype =
        type < kScalarTypes.size() ? kScalarTypes[type] : std::nullopt;
    if (!dtype) refuse("the type of value {} is unknown", type);
    return *dtype;
  }

  Json scalar(DType dtype) {
    if (dtype == DType::kBool) return Json::boolean(number<uint8_t>() != 0);
    if (dtype == DType::kF32) return Json::real(number<float>());
    if (dtype == DType::kF64) return Json::real(static_cast<float>(number<double>()));
    return Json::number(load_integer(dtype, take(size_of(dtype)).data(), 0));
  }

  Json array() {
    const auto type = number<uint32_t>();
    const int64_t count = at_most<uint64_t>("the length of an array", kMaxGgufHeaderBytes);
    if (type == kStringType) {
      for (int64_t i = 0; i < count; ++i) take(number<uint64_t>());
      return Json::string(text("({} strings)", count));
    }
    const DType dtype = scalar_type(type);
    if (count > int64_t{kLongestKept} || kept_values_ + count > kMaxJsonValues) {
      take(count * size_of(dtype));
      return Json::string(text("({} numbers)", count));
    }
    kept_values_ += count;
    std::vector<Json> items(count);
    for (Json& item : items) item = scalar(dtype);
    return Json::array(std::move(items));
  }

  std::string_view bytes_;
  size_t position_ = 0;
  int64_t kept_values_ = 0;
  std::string part_ = "the header";
};

struct TensorStart {
  int64_t offset;
  std::string name;

  auto operator<=>(const TensorStart&) const = default;  // NOLINT(modernize-use-nullptr)
};

GgufTensor read_tensor_type(GgufHeader& header) {
  constexpr int64_t kMaxRank = 4;
  constexpr int64_t kMaxElements = int64_t{1} << 48;
  Shape shape(header.at_most<uint32_t>("the number of dimensions", kMaxRank));
  int64_t elements = 1;
  for (auto extent = shape.rbegin(); extent != shape.rend(); ++extent) {
    *extent = header.at_most<uint64_t>("a dimension", kMaxFeatures);
    if (*extent == 0) header.refuse("a dimension is 0");
    if (*extent > kMaxElements / elements) header.refuse("it has over {} elements", kMaxElements);
    elements *= *extent;
  }
  const auto id = header.number<uint32_t>();
  const GgmlType* type = find_ggml_type(id);
  if (type == nullptr) header.refuse("its type, {}, is unknown", id);
  if (type->dense) return {type, {Tensor::outline(*type->dense, shape), nullptr, nullptr}};
  if (shape.empty() || shape.back() % type->block_columns != 0) {
    header.refuse("its shape is {}, but {} has blocks of {}", describe(shape), type->name,
                  type->block_columns);
  }
  shape.back() = shape.back() / type->block_columns * type->block_bytes;
  return {type, {Tensor::outline(DType::kU8, shape), nullptr, nullptr}};
}

int64_t integer_at(const Gguf& file, std::string_view key, int64_t otherwise) {
  const auto found = file.metadata.find(key);
  if (found == file.metadata.end()) return otherwise;
  const std::optional<int64_t> value = found->second.integer();
  if (!value) fail<FormatError>("{} is {}; expected an integer", key, found->second.describe());
  return *value;
}

Gguf parse_contents(std::string_view bytes, const std::shared_ptr<const FileMapping>& owner) {
  if (bytes.starts_with("version https://git-lfs")) {
    fail<FormatError>("it is a Git LFS pointer; run `git lfs pull`");
  }
  if (!bytes.starts_with("GGUF")) fail<FormatError>("it does not begin with \"GGUF\"");
  GgufHeader header(bytes);
  header.number<uint32_t>();
  if (const auto version = header.number<uint32_t>(); version != 2 && version != 3) {
    if (version != 0 && version % 0x10000 == 0)
      fail<FormatError>("big-endian GGUF is not supported");
    fail<FormatError>("its GGUF version is {}; expected 2 or 3", version);
  }
  const int64_t tensors = header.at_most<uint64_t>("the number of tensors", kMaxGgufTensors);
  const int64_t keys = header.at_most<uint64_t>("the number of keys", kMaxGgufKeys);

  Gguf file;
  for (int64_t i = 0; i < keys; ++i) {
    header.enter(text("key {} of {}", i + 1, keys));
    const std::string key = header.name();
    header.enter(key);
    if (!file.metadata.emplace(key, header.value()).second) header.refuse("the key is there twice");
  }
  const int64_t alignment = integer_at(file, "general.alignment", 32);
  if (alignment > 1 << 30 || alignment < 1 ||
      !std::has_single_bit(static_cast<uint64_t>(alignment))) {
    fail<FormatError>("general.alignment is {}; expected a power of two", alignment);
  }
  std::set<TensorStart> starts;
  for (int64_t i = 0; i < tensors; ++i) {
    header.enter(text("tensor {} of {}", i + 1, tensors));
    const std::string name = header.name();
    header.enter(name);
    if (!file.tensors.emplace(name, read_tensor_type(header)).second) {
      header.refuse("the tensor is there twice");
    }
    starts.insert({header.at_most<uint64_t>("its offset", int64_t{1} << 60), name});
  }

  const int64_t start = round_up(header.position(), alignment);
  int64_t end = 0;
  for (const auto& [offset, name] : starts) {
    header.enter(name);
    StoredTensor& stored = file.tensors.at(name).stored;
    if (offset % alignment != 0) header.refuse("its offset, {}, is not aligned", offset);
    if (offset < end) header.refuse("it overlaps the tensor before it");
    end = offset + stored.outline.bytes();
    if (start + end > std::ssize(bytes)) {
      header.refuse("it ends at byte {}, but the file has {}; is the download complete?",
                    start + end, bytes.size());
    }
    stored.data = reinterpret_cast<const std::byte*>(bytes.data()) + start + offset;
    stored.owner = owner;
    stored.file = owner.get();
  }
  return file;
}

Gguf open_part(const fs::path& path) {
  const MappedFile file = map_file(path);
  Gguf part = parse_gguf(file.bytes, file.owner, path.native());
  part.path = path;
  return part;
}

bool is_named_as_part(const std::string& name) {
  static const Pattern part(R"(.*-\d{5}-of-\d{5}\.gguf$)");
  return part.matches(name);
}

fs::path part_of(const fs::path& any, int64_t index, int64_t count) {
  const std::string& name = any.native();
  return text("{}-{:05}-of-{:05}.gguf", name.substr(0, name.size() - kPartSuffix), index + 1,
              count);
}

}  // namespace

Gguf parse_gguf(std::string_view bytes, const std::shared_ptr<const FileMapping>& owner,
                std::string_view source) {
  try {
    Gguf file = parse_contents(bytes, owner);
    for (const char* key : {"split.count", "split.no", "split.tensors.count"})
      integer_at(file, key, 0);
    return file;
  } catch (const FormatError& error) {
    fail<FormatError>("{}: {}", source, error.what());
  }
}

Gguf open_gguf(const fs::path& path) {
  Gguf model = open_part(path);
  const int64_t count = integer_at(model, "split.count", 1);
  if (count <= 1) return model;
  if (count > kMaxGgufParts || !is_named_as_part(path.filename())) {
    fail<FormatError>(
        "{} is one of {} parts; expected at most {}, named as in model-00001-of-00003.gguf",
        path.native(), count, kMaxGgufParts);
  }
  for (int64_t index = 0; index < count; ++index) {
    const fs::path own = part_of(path, index, count);
    if (!is_listed(own))
      fail<FormatError>("{} is missing; is the download complete?", own.native());
    Gguf part = open_part(own);
    if (integer_at(part, "split.no", -1) != index || integer_at(part, "split.count", 1) != count) {
      fail<FormatError>("{} is not part {} of {}, going by its header", own.native(), index + 1,
                        count);
    }
    if (index == 0) model = {own, std::move(part.metadata), {}};
    model.tensors.merge(part.tensors);
    if (!part.tensors.empty()) {
      fail<FormatError>("{}: {} is in an earlier part too", own.native(),
                        part.tensors.begin()->first);
    }
    if (std::ssize(model.tensors) > kMaxGgufTensors) {
      fail<FormatError>("{} has more tensors than the limit of {}", path.native(), kMaxGgufTensors);
    }
  }
  const int64_t stated = integer_at(model, "split.tensors.count", std::ssize(model.tensors));
  if (stated != std::ssize(model.tensors)) {
    fail<FormatError>("{}: its parts have {} tensors, but split.tensors.count is {}", path.native(),
                      model.tensors.size(), stated);
  }
  return model;
}

fs::path find_gguf(const fs::path& path) {
  const auto is_gguf = [](const fs::path& file) {
    return lower_case(file.extension().native()) == ".gguf";
  };
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return is_gguf(path) ? path : fs::path();
  std::map<std::string, fs::path> models;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, ignored)) {
    const std::string name = entry.path().filename();
    if (name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json")) return {};
    // A vision tower and an importance matrix come in GGUF files too.
    const bool is_companion = name.find("mmproj") != std::string::npos ||
                              name.starts_with("imatrix") || name.ends_with("imatrix.gguf");
    if (!is_gguf(name) || is_companion || name.starts_with('.')) continue;
    models.emplace(is_named_as_part(name) ? name.substr(0, name.size() - kPartSuffix) : name,
                   entry.path());
  }
  if (models.size() > 1) {
    fail<FormatError>("{} has {} GGUF models, such as {} and {}; name one file", path.native(),
                      models.size(), models.begin()->second.filename().native(),
                      models.rbegin()->second.filename().native());
  }
  return models.empty() ? fs::path() : models.begin()->second;
}

}  // namespace bitkiln
