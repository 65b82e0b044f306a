#include "weight/hadamard_matrices.hpp"

#include <array>
#include <bit>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "base/error.hpp"

namespace bitkiln {
namespace {

using Signs = std::vector<int8_t>;
using Family = std::map<int, Signs>;

template <class Entry>
Signs tabulate(int order, const Entry& entry) {
  Signs signs;
  for (int row = 0; row < order; ++row) {
    for (int column = 0; column < order; ++column) {
      signs.push_back(static_cast<int8_t>(entry(row, column)));
    }
  }
  return signs;
}

// Entry `column` of a row of `length` signs, the first in the top bit; a set bit is -1.
int sign_in(uint64_t row, int length, int column) {
  return (row >> (length - 1 - column) & 1) != 0 ? -1 : 1;
}

Signs from_rows(const std::vector<uint64_t>& rows) {
  const int order = static_cast<int>(rows.size());
  return tabulate(order, [&](int row, int column) { return sign_in(rows[row], order, column); });
}

// The Legendre symbol of each residue.
std::vector<int> quadratic_character(int prime) {
  std::vector<int> character(prime, -1);
  for (int root = 0; root < prime; ++root) character[root * root % prime] = root == 0 ? 0 : 1;
  return character;
}

// Paley's first construction, for a prime order - 1.
Signs paley_skew(int order) {
  const int prime = order - 1;
  const std::vector<int> character = quadratic_character(prime);
  return tabulate(order, [&](int row, int column) {
    if (row == column || column == 0) return 1;
    return row == 0 ? -1 : character[(row - column + prime) % prime];
  });
}

// Paley's second: [[C + I, C - I], [C - I, -C - I]] for a conference matrix C.
Signs paley_symmetric(int order) {
  const int half = order / 2;
  const int prime = half - 1;
  const std::vector<int> character = quadratic_character(prime);
  return tabulate(order, [&](int row, int column) {
    const int i = row % half;
    const int j = column % half;
    if (i == j) return row < half && column < half ? 1 : -1;
    const int conference = i == 0 || j == 0 ? 1 : character[(i - j + prime) % prime];
    return row >= half && column >= half ? -conference : conference;
  });
}

// Williamson's array of four circulant matrices, given by their first rows.
Signs williamson(int order, const std::array<uint64_t, 4>& first_rows) {
  constexpr std::array<int, 16> kBlocks{1, 2, 3, 4, -2, 1, -4, 3, -3, 4, 1, -2, -4, -3, 2, 1};
  const int side = order / 4;
  return tabulate(order, [&](int row, int column) {
    const int block = kBlocks[row / side * 4 + column / side];
    const int sign = sign_in(first_rows[std::abs(block) - 1], side, (column - row + order) % side);
    return block < 0 ? -sign : sign;
  });
}

// [[A, A], [A, -A]]
Signs doubled(int half, const Signs& signs) {
  return tabulate(2 * half, [&](int row, int column) {
    const int sign = row >= half && column >= half ? -1 : 1;
    return sign * signs[row % half * half + column % half];
  });
}

Family fast_family() {
  return {
      {1, {1}},
      {12, from_rows({0x400, 0xd55, 0x13c, 0x769, 0x04f, 0x5da, 0x313, 0x676, 0x3c4, 0x69d, 0x0f1,
                      0x5a7})},
      {20, from_rows({0x7bcc9, 0xbdc74, 0xdee2a, 0xef705, 0xf7992, 0x83ec6, 0x45d63,
                      0x26eb1, 0x17758, 0x0f9ac, 0xca5f0, 0xe52e8, 0x72b64, 0x397a2,
                      0x9cbc1, 0xb65ef, 0x5f2f7, 0xabb7b, 0xd1fbd, 0x6cfde})},
      {28,
       from_rows({0x7e796b3, 0xbe3eb59, 0xdf1d5ec, 0xef8eab6, 0xf7c751b, 0xfbe1acd, 0xfcf2d66,
                  0xc2fe62d, 0xe17d356, 0x71bc9ab, 0x39de4d5, 0x1def26a, 0x0ff5935, 0x87f8cda,
                  0xa4cdfe1, 0x5366ff0, 0xa9b37b8, 0x54dbb9c, 0x2a6fd8e, 0x9537e87, 0x4b9bf43,
                  0x9948f3f, 0x4ca47df, 0x27523ef, 0x92ab1f7, 0xc8578fb, 0x652bc7d, 0x3295e7e})},
      {40, doubled(20, paley_skew(20))},
  };
}

Family rotation_family() {
  return {
      {1, {1}},
      {12, paley_skew(12)},
      {20, paley_skew(20)},
      {28, paley_symmetric(28)},
      {36, paley_symmetric(36)},
      {40, doubled(20, paley_skew(20))},
      {52, williamson(52, {0xb0d, 0xe07, 0x59a, 0xf6f})},
      {60, paley_skew(60)},
      {108, paley_skew(108)},
      {140, paley_skew(140)},
      {156, williamson(156, {0xd7d9e6fac, 0x767ad79b8, 0xcbaded74c, 0x395f123ea7})},
      {172, williamson(172, {0x39851322867, 0x103d649af02, 0xa6a17a1594, 0x1c2d9fe6d0e})},
  };
}

}  // namespace

std::span<const int8_t> hadamard_matrix(HadamardFamily family, int order) {
  static const Family fast = fast_family();
  static const Family rotation = rotation_family();
  const Family& matrices = family == HadamardFamily::kFast ? fast : rotation;
  if (const auto found = matrices.find(order); found != matrices.end()) return found->second;
  std::string orders;
  for (const auto& [known, signs] : matrices) orders += text("{}{}", known == 1 ? "" : ", ", known);
  fail("there is no Hadamard matrix for the multiple {}: expected one of {}", order, orders);
}

Hadamard rotation_hadamard(int64_t size) {
  // The writers take the first that divides the size, even where a later one would do better.
  for (const int outer : {172, 156, 140, 108, 60, 52, 36, 28, 40, 20, 12, 1}) {
    if (size % outer != 0) continue;
    if (size > 0 && std::has_single_bit(static_cast<uint64_t>(size / outer))) return {size, outer};
    break;
  }
  fail<FormatError>(
      "no Hadamard rotation has the size {}: it must be a power of two times 1, 12, 20, 28, 36, "
      "52, 60, 108, 140, 156 or 172",
      size);
}

}  // namespace bitkiln
