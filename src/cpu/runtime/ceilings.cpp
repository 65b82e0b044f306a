#include "cpu/runtime/ceilings.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <memory>

#include "cpu/runtime/huge_pages.hpp"
#include "cpu/runtime/workers.hpp"

namespace bitkiln::cpu {
namespace {

template <class Body>
double fastest_seconds(const Body& body) {
  constexpr int kTries = 3;
  std::chrono::duration<double> fastest = std::chrono::hours(1);
  for (int i = 0; i < kTries; ++i) {
    const auto start = std::chrono::steady_clock::now();
    body();
    fastest = std::min<decltype(fastest)>(fastest, std::chrono::steady_clock::now() - start);
  }
  return fastest.count();
}

}  // namespace

double read_bandwidth(const Kernels& kernels, int64_t bytes, int threads) {
  struct alignas(64) Piece {
    std::byte bytes[1 << 20];
  };
  const int64_t count = ceil_div(bytes, sizeof(Piece));
  const int64_t total = count * int64_t{sizeof(Piece)};
  const auto pieces = std::make_unique_for_overwrite<Piece[]>(count);
  prefer_huge_pages(reinterpret_cast<uintptr_t>(pieces.get()), total);
  const auto for_each_piece = [&](const auto& visit) {
    share_out(own_threads(), threads, count, 1, [&](int64_t i, int64_t) { visit(pieces[i]); });
  };
  for_each_piece([](Piece& piece) { std::memset(piece.bytes, 1, sizeof(piece)); });

  double best = 0;
  for (const int streams : {1, 2, 4}) {
    for (const int ahead : {0, 2048, 8192}) {
      const double seconds = fastest_seconds([&] {
        for_each_piece([&](const Piece& piece) {
          kernels.rows->read(piece.bytes, sizeof(piece), streams, ahead, streams_into_l2());
        });
      });
      best = std::max(best, static_cast<double>(total) / seconds);
    }
  }
  return best;
}

double peak_operations(const Engine& engine, int threads) {
  constexpr int64_t kRounds = 1 << 13;
  constexpr int64_t kTurnsPerThread = 64;
  std::atomic<int64_t> products;
  const double seconds = fastest_seconds([&] {
    products = 0;
    share_out(own_threads(), threads, threads * kTurnsPerThread, 1,
              [&](int64_t, int64_t) { products += engine.spin(kRounds); });
  });
  return 2 * static_cast<double>(products) / seconds;
}

}  // namespace bitkiln::cpu
