#include "weight/archive.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/error.hpp"

// An archive is the magic, its version, then the numbers and tensors in the order of
// for_each_field(). A number is a little-endian int64. A tensor is its type's place in kTypes (-1,
// and no more, if it is absent), its rank, its shape, and its bytes, padded with zeros to a
// multiple of 8.
namespace bitkiln {
namespace {

constexpr std::string_view kMagic = "bitkilnW";
constexpr int64_t kVersion = 2;

// An enumerator is stored as its place in one of these lists, which may only grow at the end.
constexpr std::array kTypes{DType::kU8,   DType::kI16, DType::kU32,  DType::kI32, DType::kF16,
                            DType::kBF16, DType::kF32, DType::kE4M3, DType::kE8M0};
constexpr std::array kElements{Element::kInteger,      Element::kE4M3,       Element::kE5M2,
                               Element::kE4M3Fnuz,     Element::kE5M2Fnuz,   Element::kE2M1,
                               Element::kTrellis3Inst, Element::kTrellisMcg, Element::kTrellisMul1};
constexpr std::array kRoundings{Rounding::kNone, Rounding::kHalf, Rounding::kInt8};

template <class AnyWeight, class Coder>
void for_each_field(AnyWeight& weight, Coder& coder) {
  coder.number(weight.in_features);
  coder.number(weight.out_features);
  coder.choice(weight.codes.element, kElements);
  coder.number(weight.codes.channels);
  coder.length(weight.codes.runs);
  for (auto& run : weight.codes.runs) {
    coder.number(run.columns);
    coder.number(run.bits);
    coder.number(run.zero_point);
  }
  coder.tensor(weight.codes.words);
  coder.number(weight.groups);
  coder.tensor(weight.group_of);
  coder.tensor(weight.zero_points);
  for (auto* table : {&weight.scale, &weight.outer_scale, &weight.final_scale}) {
    coder.tensor(table->values);
    coder.number(table->channel_block);
    coder.number(table->divides);
  }
  coder.choice(weight.rounding, kRoundings);
  for (auto* hadamard : {&weight.before.hadamard, &weight.after.hadamard}) {
    coder.number(hadamard->block);
    coder.number(hadamard->outer);
  }
  coder.tensor(weight.before.scales);
  coder.number(weight.before.rotations.group);
  coder.tensor(weight.before.rotations.pairs);
  coder.tensor(weight.before.rotations.angles);
  coder.tensor(weight.before.permutation);
  coder.number(weight.before.rounds_to_int8);
  coder.tensor(weight.after.scales);
  coder.tensor(weight.bias);
  if (coder.version() >= 2) coder.number(weight.thinned);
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
  for_each_field(weight, measurer);
  Tensor bytes = Tensor::zeros(DType::kU8, {measurer.size()});
  Encoder encoder(bytes.mutable_data());
  for_each_field(weight, encoder);
  return bytes;
}

Weight unarchive(std::span<const std::byte> bytes) {
  try {
    Decoder decoder(bytes);
    Weight weight;
    for_each_field(weight, decoder);
    decoder.finish();
    validate(weight);
    return weight;
  } catch (const FormatError& error) {
    fail<FormatError>("cannot read a stored bitkiln weight: {}", error.what());
  }
}

}  // namespace bitkiln
