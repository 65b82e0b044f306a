#include "weight/archive.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <concepts>
#include <cstring>
#include <string_view>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "weight/fields.hpp"

// An archive is the magic, its version, then the numbers and tensors in the order of
// for_each_field(). A number is a little-endian int64, which for a float holds its bits. A tensor
// is its type's place in kTypes (-1, and no more, if it is absent), its rank, its shape, and its
// bytes, padded with zeros to a multiple of 8.
namespace bitkiln {
namespace {

constexpr std::string_view kMagic = "bitkilnW";
constexpr int64_t kVersion = 3;

// An enumerator is stored as its place in one of these lists, which may only grow at the end.
constexpr std::array kTypes{DType::kU8,   DType::kI16, DType::kU32,  DType::kI32,  DType::kF16,
                            DType::kBF16, DType::kF32, DType::kE4M3, DType::kE8M0, DType::kI8};
constexpr std::array kElements{Element::kInteger,
                               Element::kE4M3,
                               Element::kE5M2,
                               Element::kE4M3Fnuz,
                               Element::kE5M2Fnuz,
                               Element::kE2M1,
                               Element::kTrellis3Inst,
                               Element::kTrellisMcg,
                               Element::kTrellisMul1,
                               Element::kTable,
                               Element::kTrellisMul1Half,
                               Element::kBinary,
                               Element::kTernary};
constexpr std::array kRoundings{Rounding::kNone, Rounding::kHalf, Rounding::kInt8};
constexpr std::array kEncodings{ScaleEncoding::kNumber, ScaleEncoding::kSquared,
                                ScaleEncoding::kUint4};

template <class Member, class Coder>
void code_member(Member& member, Coder& coder) {
  using Type = std::remove_const_t<Member>;
  if constexpr (std::same_as<Type, Tensor>) {
    coder.tensor(member);
  } else if constexpr (std::same_as<Type, Element>) {
    coder.choice(member, kElements);
  } else if constexpr (std::same_as<Type, Rounding>) {
    coder.choice(member, kRoundings);
  } else if constexpr (std::same_as<Type, ScaleEncoding>) {
    coder.choice(member, kEncodings);
  } else if constexpr (std::same_as<Type, CodeTable>) {
    for (auto& value : member) coder.real(value);
  } else if constexpr (std::same_as<Type, std::vector<CodeRun>>) {
    coder.length(member);
    for (auto& run : member) {
      coder.number(run.columns);
      coder.number(run.bits);
      coder.number(run.zero_point);
    }
  } else {
    coder.number(member);
  }
}

template <class AnyWeight, class Coder>
void code_fields(AnyWeight& weight, Coder& coder) {
  for_each_field(
      [&](const Field& field, auto& member) {
        if (field.version <= coder.version()) code_member(member, coder);
      },
      weight);
}

// Before version 3, a scale's type told its encoding.
void infer_encodings(Weight& weight) {
  for (const auto member : kScaleTables) {
    ScaleTable& table = weight.*member;
    if (table && table.values.dtype() == DType::kU8) table.encoding = ScaleEncoding::kSquared;
  }
}

// With no destination, it only measures.
class Encoder {
 public:
  explicit Encoder(std::byte* out) : out_(out) {
    append(kMagic.data(), kMagic.size());
    number(kVersion);
  }

  static int64_t version() { return kVersion; }

  void number(int64_t value) { append(&value, sizeof value); }
  void real(float value) { number(std::bit_cast<uint32_t>(value)); }

  template <class T, size_t kCount>
  void choice(T value, const std::array<T, kCount>& choices) {
    number(std::ranges::find(choices, value) - choices.begin());
  }

  void length(const std::vector<CodeRun>& runs) { number(std::ssize(runs)); }

  void tensor(const Tensor& tensor) {
    if (!tensor) return number(-1);
    choice(tensor.dtype(), kTypes);
    number(std::ssize(tensor.shape()));
    for (const int64_t extent : tensor.shape()) number(extent);
    append(tensor.data(), tensor.bytes());
  }

  int64_t size() const { return size_; }

 private:
  void append(const void* data, int64_t bytes) {
    if (out_ != nullptr && bytes > 0) std::memcpy(out_ + size_, data, bytes);
    size_ += round_up(bytes, 8);
  }

  std::byte* out_;
  int64_t size_ = 0;
};

class Decoder {
 public:
  explicit Decoder(std::span<const std::byte> bytes) : rest_(bytes) {
    if (bytes.size() < kMagic.size() ||
        std::memcmp(take(kMagic.size()), kMagic.data(), kMagic.size()) != 0) {
      fail<FormatError>("it does not begin with \"{}\"", kMagic);
    }
    version_ = next();
    if (version_ < 1 || version_ > kVersion) {
      fail<FormatError>("it has version {}, and this release reads up to {}; upgrade bitkiln",
                        version_, kVersion);
    }
  }

  int64_t version() const { return version_; }

  template <class T>
  void number(T& value) {
    const int64_t stored = next();
    value = static_cast<T>(stored);
    if (static_cast<int64_t>(value) != stored) fail<FormatError>("{} is out of range", stored);
  }

  template <class T, size_t kCount>
  void choice(T& value, const std::array<T, kCount>& choices) {
    value = choices[next_within(0, kCount - 1)];
  }

  void real(float& value) {
    uint32_t bits = 0;
    number(bits);
    value = std::bit_cast<float>(bits);
  }

  void length(std::vector<CodeRun>& runs) { runs.resize(next_within(0, 64)); }

  void tensor(Tensor& tensor) {
    const int64_t type = next_within(-1, kTypes.size() - 1);
    if (type < 0) return;
    Shape shape(next_within(0, 2));
    for (int64_t& extent : shape) extent = next_within(0, kMaxFeatures);
    const int64_t bytes = Tensor::outline(kTypes[type], shape).bytes();
    const std::byte* data = take(bytes);
    tensor = Tensor::zeros(kTypes[type], shape);
    std::copy_n(data, bytes, tensor.mutable_data());
  }

  void finish() const {
    if (!rest_.empty()) fail<FormatError>("it has {} bytes too many", rest_.size());
  }

 private:
  const std::byte* take(int64_t bytes) {
    const int64_t padded = round_up(bytes, 8);
    if (padded > std::ssize(rest_)) {
      fail<FormatError>("it is truncated: {} more bytes are needed, and {} are left", padded,
                        rest_.size());
    }
    const std::byte* data = rest_.data();
    rest_ = rest_.subspan(padded);
    return data;
  }

  int64_t next() {
    int64_t value = 0;
    std::memcpy(&value, take(sizeof value), sizeof value);
    return value;
  }

  int64_t next_within(int64_t least, int64_t most) {
    const int64_t value = next();
    if (value < least || value > most) {
      fail<FormatError>("it has {} where {} to {} is expected", value, least, most);
    }
    return value;
  }

  std::span<const std::byte> rest_;
  int64_t version_ = 0;
};

}  // namespace

Tensor archive(const Weight& weight) {
  Encoder measurer(nullptr);
  code_fields(weight, measurer);
  Tensor bytes = Tensor::zeros(DType::kU8, {measurer.size()});
  Encoder encoder(bytes.mutable_data());
  code_fields(weight, encoder);
  return bytes;
}

Weight unarchive(std::span<const std::byte> bytes) {
  try {
    Decoder decoder(bytes);
    Weight weight;
    code_fields(weight, decoder);
    if (decoder.version() < 3) infer_encodings(weight);
    decoder.finish();
    validate(weight);
    return weight;
  } catch (const FormatError& error) {
    fail<FormatError>("cannot read a stored bitkiln weight: {}", error.what());
  }
}

}  // namespace bitkiln
