#include "formats/containers/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "base/error.hpp"
#include "formats/containers/mapped_file.hpp"
#include "formats/json.hpp"

// A file is the header's length in 8 bytes, the header, and the tensors' bytes without gaps. The
// header maps each name to a dtype, a shape and two offsets, counted from the header's end.
namespace bitkiln {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kLengthBytes = 8;

constexpr std::array<std::pair<std::string_view, DType>, 19> kTypeNames{{
    {"F16", DType::kF16},
    {"I32", DType::kI32},
    {"BF16", DType::kBF16},
    {"F32", DType::kF32},
    {"BOOL", DType::kBool},
    {"U8", DType::kU8},
    {"I8", DType::kI8},
    {"U16", DType::kU16},
    {"I16", DType::kI16},
    {"U32", DType::kU32},
    {"U64", DType::kU64},
    {"I64", DType::kI64},
    {"F64", DType::kF64},
    {"F8_E4M3", DType::kE4M3},
    {"F8_E5M2", DType::kE5M2},
    {"F8_E4M3FNUZ", DType::kE4M3Fnuz},
    {"F8_E5M2FNUZ", DType::kE5M2Fnuz},
    {"F8_E8M0", DType::kE8M0},
    {"F4", DType::kE2M1Pair},
}};

struct Extent {
  int64_t begin;
  int64_t end;
  StoredTensors::iterator tensor;
};

const Json& field_of(const Json& entry, std::string_view name) {
  const Json* field = entry.find(name);
  if (field == nullptr) fail<FormatError>("it has no {}", name);
  return *field;
}

std::vector<int64_t> sizes_in(const Json& list) {
  std::vector<int64_t> sizes;
  sizes.reserve(list.items.size());
  for (const Json& item : list.items) sizes.push_back(item.integer().value_or(-1));
  if (!list.is(Json::Kind::kArray) || std::ranges::any_of(sizes, [](int64_t n) { return n < 0; })) {
    fail<FormatError>("its {}, {}, is not a list of sizes", list.key, list.describe());
  }
  return sizes;
}

Tensor outline_of(const Json& entry) {
  const Json& dtype = field_of(entry, "dtype");
  const auto* type = std::ranges::find_if(
      kTypeNames, [&](const auto& known) { return known.first == dtype.scalar; });
  if (type == kTypeNames.end()) fail<FormatError>("its dtype, {}, is unknown", dtype.describe());
  Shape shape = sizes_in(field_of(entry, "shape"));
  if (shape.size() > kMaxTensorRank) {
    fail<FormatError>("it has {} dimensions, above the limit of {}", shape.size(), kMaxTensorRank);
  }
  if (type->second == DType::kE2M1Pair) {
    // The file counts 4-bit numbers, and a Tensor their pairs.
    if (shape.empty() || shape.back() % 2 != 0) {
      fail<FormatError>("its rows of 4-bit numbers, {}, are not whole bytes", describe(shape));
    }
    shape.back() /= 2;
  }
  return Tensor::outline(type->second, std::move(shape));
}

Extent add_tensor(const Json& entry, StoredTensors& tensors) {
  if (entry.key.size() > kMaxNameBytes) {
    fail<FormatError>("its name is longer than the limit of {} bytes", kMaxNameBytes);
  }
  Tensor outline = outline_of(entry);
  const std::vector<int64_t> offsets = sizes_in(field_of(entry, "data_offsets"));
  if (offsets.size() != 2 || offsets[1] - offsets[0] != outline.bytes()) {
    fail<FormatError>("{} takes {} bytes, which disagrees with its data_offsets, {}",
                      outline.describe(), outline.bytes(), abridged(describe(offsets)));
  }
  const size_t before = tensors.size();
  const auto tensor =
      tensors.emplace_hint(tensors.end(), entry.key, StoredTensor{std::move(outline), {}, {}});
  if (tensors.size() == before) fail<FormatError>("it is listed twice");
  return {offsets[0], offsets[1], tensor};
}

void check_coverage(std::vector<Extent>& extents, int64_t data_bytes, std::string_view source) {
  std::ranges::sort(extents, {}, [](const Extent& e) { return std::pair(e.begin, e.end); });
  int64_t end = 0;
  std::string_view previous;
  for (const Extent& extent : extents) {
    const std::string& name = extent.tensor->first;
    if (extent.begin < end) {
      fail<FormatError>("{}: the tensors {} and {} overlap, at bytes {} to {}", source, previous,
                        name, extent.begin, std::min(end, extent.end));
    }
    if (extent.begin > end) {
      fail<FormatError>("{}: no tensor holds bytes {} to {}, before {}", source, end, extent.begin,
                        name);
    }
    if (extent.end > data_bytes) {
      fail<FormatError>(
          "{} is truncated: it has {} of its {} bytes of data, and ends inside {}; download it "
          "again",
          source, data_bytes, extents.back().end, name);
    }
    end = extent.end;
    previous = name;
  }
  if (end < data_bytes) {
    fail<FormatError>("{} has {} bytes after its last tensor; download it again", source,
                      data_bytes - end);
  }
}

}  // namespace

std::string_view safetensors_header(std::string_view bytes, std::string_view source) {
  if (bytes.size() <= kLengthBytes) {
    fail<FormatError>("{} is truncated: it has only {} bytes", source, bytes.size());
  }
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length == 0 || length > kMaxHeaderBytes) {
    if (bytes.starts_with("PK\3\4") || bytes.starts_with("\x80\2")) {
      fail<FormatError>("{} is a pickle, which is never loaded; convert it to safetensors", source);
    }
    if (bytes.starts_with("GGUF")) fail<FormatError>("{} is a GGUF file, not safetensors", source);
    fail<FormatError>(
        "{} is not a safetensors file: its header would have {} bytes, outside the limits of 1 to "
        "{}",
        source, length, kMaxHeaderBytes);
  }
  if (length > bytes.size() - kLengthBytes) {
    fail<FormatError>("{} is truncated: it has {} bytes, and its header alone takes {}", source,
                      bytes.size(), length);
  }
  return bytes.substr(kLengthBytes, length);
}

Safetensors parse_safetensors(std::string_view bytes,
                              const std::shared_ptr<const FileMapping>& owner,
                              std::string_view source) {
  const std::string_view header = safetensors_header(bytes, source);
  const std::string_view data = bytes.substr(kLengthBytes + header.size());
  Safetensors file;
  std::vector<Extent> extents;
  for_each_json_member(header, text("the header of {}", source), {}, [&](const Json& entry) {
    if (entry.key == "__metadata__") {
      for (const Json& item : entry.items) file.metadata[item.key] = item.scalar;
      return;
    }
    try {
      extents.push_back(add_tensor(entry, file.tensors));
    } catch (const FormatError& error) {
      fail<FormatError>("{}: tensor {}: {}", source, abridged(entry.key), error.what());
    }
  });
  check_coverage(extents, std::ssize(data), source);
  for (const Extent& extent : extents) {
    extent.tensor->second.data = reinterpret_cast<const std::byte*>(data.data()) + extent.begin;
    extent.tensor->second.owner = owner;
    extent.tensor->second.file = owner.get();
  }
  return file;
}

Safetensors open_safetensors(const std::filesystem::path& path) {
  const MappedFile file = map_file(path);
  return parse_safetensors(file.bytes, file.owner, path.native());
}

std::string_view safetensors_name_of(DType dtype) {
  return std::ranges::find(kTypeNames, dtype, &decltype(kTypeNames)::value_type::second)->first;
}

}  // namespace bitkiln
