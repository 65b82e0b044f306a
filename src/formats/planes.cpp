#include "formats/planes.hpp"

#include <array>

#include "formats/shuffle.hpp"

namespace bitkiln {
namespace {

// Eight codes fill kBits whole bytes in either layout, and each bit of one has a fixed place in the
// other. So a conversion is one table look-up per byte.
template <int kBits>
class Octets {
 public:
  using Table = std::array<std::array<uint64_t, 256>, kBits>;

  Octets() {
    for_each_plane([&](int first_bit, int width) {
      for (int code = 0; code < 8; ++code) {
        for (int bit = 0; bit < width; ++bit) {
          const int planar = 8 * first_bit + code * width + bit;
          const int plain = code * kBits + first_bit + bit;
          connect(to_fields_, planar, plain);
          connect(to_planes_, plain, planar);
        }
      }
    });
  }

  // Converts the 4 · kBits bytes of one run.
  void convert(bool to_planes, const std::byte* source, std::byte* out) const {
    const Table& table = to_planes ? to_planes_ : to_fields_;
    for (int octet = 0; octet < 4; ++octet) {
      uint64_t converted = 0;
      for (int byte = 0; byte < kBits; ++byte) {
        converted |= table[byte][static_cast<uint8_t>(source[place(!to_planes, octet, byte)])];
      }
      for (int byte = 0; byte < kBits; ++byte) {
        out[place(to_planes, octet, byte)] = static_cast<std::byte>(converted >> 8 * byte);
      }
    }
  }

 private:
  template <class Visit>
  static constexpr void for_each_plane(const Visit& visit) {
    int first_bit = 0;
    for (int width = 4; width > 0; width /= 2) {
      if ((kBits & width) != 0) visit(first_bit, width);
      first_bit += kBits & width;
    }
  }

  // Where byte `byte` of an octet lies in its run.
  static constexpr int place(bool planar, int octet, int byte) {
    int at = octet * kBits + byte;
    for_each_plane([&](int first_bit, int width) {
      if (planar && byte >= first_bit) at = 4 * first_bit + octet * width + byte - first_bit;
    });
    return at;
  }

  static void connect(Table& table, int from, int to) {
    for (int byte = 0; byte < 256; ++byte) {
      table[from / 8][byte] |= static_cast<uint64_t>(byte >> from % 8 & 1) << to;
    }
  }

  Table to_fields_{};
  Table to_planes_{};
};

template <int kBits, bool kToPlanes>
void convert_runs(const std::byte* source, int64_t bytes, std::byte* out) {
  static const Octets<kBits> octets;
  for (int64_t at = 0; at < bytes; at += int64_t{4} * kBits) {
    octets.convert(kToPlanes, source + at, out + at);
  }
}

template <bool kToPlanes>
Tensor convert(const Tensor& words, int bits, const Threads& threads) {
  if (!has_several_planes(bits)) return words;
  auto* convert_rows = convert_runs<3, kToPlanes>;
  if (bits == 5) convert_rows = convert_runs<5, kToPlanes>;
  if (bits == 6) convert_rows = convert_runs<6, kToPlanes>;
  if (bits == 7) convert_rows = convert_runs<7, kToPlanes>;
  Tensor result = Tensor::zeros(words.dtype(), words.shape());
  const int64_t row_bytes = 4 * words.dim(1);
  threads.for_ranges(words.dim(0), rows_per_task(row_bytes), [&](int64_t begin, int64_t end) {
    convert_rows(words.data() + begin * row_bytes, (end - begin) * row_bytes,
                 result.mutable_data() + begin * row_bytes);
  });
  return result;
}

}  // namespace

Tensor fields_from_planes(const Tensor& words, int bits, const Threads& threads) {
  return convert<false>(words, bits, threads);
}

Tensor planes_from_fields(const Tensor& words, int bits, const Threads& threads) {
  return convert<true>(words, bits, threads);
}

}  // namespace bitkiln
