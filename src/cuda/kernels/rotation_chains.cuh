#pragma once

#include "cuda/kernels/rotation_tile.cuh"

// Shared memory limits the rotation of many rows, and chains halve its traffic. The pairs of two
// consecutive rounds form cycles of even length. Every other column of such a cycle is *kept*: each
// pair of either round then has one kept column, which stays in registers between the two. So the
// lanes of a chain go from pair to pair, each time putting one column back and taking another.
namespace bitkiln::cuda {

template <int kRows>
class Chains {
 public:
  using Columns = Tile<kRows>;

  BITKILN_INLINE Chains(char* shared, const RotationLayout& layout, const Turns<kRows>& turns)
      : links_(reinterpret_cast<Link*>(shared + layout.chains)), turns_(turns) {}

  // Uses the memory of a tile.
  BITKILN_INLINE void prepare(char* scratch) const {
    const Reach* reaches = follow_cycles(reinterpret_cast<Reach*>(scratch));
    for (int chain = threadIdx.x; chain < kPairs; chain += kThreads) {
      u32 kept = turns_.at(0, chain).first;
      BITKILN_ROLLED
      for (int round = 0; round < kRounds; ++round) {
        const Turn turn = turns_.of_column(round, kept);
        const auto least = [&](u32 offset) {
          return reaches[round * kStrip + Columns::name_of(offset)].least;
        };
        const bool is_last = round == kRounds - 1;
        const bool swaps = !is_last && least(turn.second) < least(kept);
        links_[round * kPairs + chain] = {turn.cos, turn.sin, turn.second,
                                          swaps || is_last ? kept : turn.second};
        if (swaps) kept = turn.second;
      }
    }
    __syncthreads();
  }

  // As Turns::apply, with the same bits.
  BITKILN_INLINE void apply(const Columns& tile) const {
    Share kept[kOwnChains];
    __syncthreads();
    for_each_own([&](int i, int chain) { kept[i] = tile.load(turns_.at(0, chain).first); });
    Link links[kOwnChains];
    for_each_own([&](int i, int chain) { links[i] = links_[chain]; });
    BITKILN_ROLLED
    for (int round = 1; round < kRounds; ++round) {
      Share others[kOwnChains];
      for_each_own([&](int i, int) { others[i] = tile.load(links[i].taken); });
      for_each_own([&](int i, int chain) {
        const Link link = links[i];
        links[i] = links_[round * kPairs + chain];
        Columns::turn({link.cos, link.sin}, kept[i], others[i]);
        const bool swaps = link.given != link.taken;
        tile.store(link.given, chosen(swaps, kept[i], others[i]));
        kept[i] = chosen(swaps, others[i], kept[i]);
      });
      __syncthreads();
    }
    for_each_own([&](int i, int) {
      Share other = tile.load(links[i].taken);
      Columns::turn({links[i].cos, links[i].sin}, kept[i], other);
      tile.store(links[i].given, kept[i]);
      tile.store(links[i].taken, other);
    });
  }

 private:
  using Share = typename Columns::Share;

  static constexpr int kChainsAtOnce = kThreads / Columns::kColumnLanes;
  static constexpr int kOwnChains = pieces(kPairs, kChainsAtOnce);

  // A chain's pair in one round: its turn, the column that joins it and the one that then leaves.
  struct alignas(16) Link {
    float cos;
    float sin;
    u32 taken;
    u32 given;
  };

  // Of a walk over every other column of a cycle: where it ends, and the least column on the way.
  struct alignas(4) Reach {
    unsigned short end;
    unsigned short least;
  };

  template <class Visit>
  BITKILN_INLINE static void for_each_own(const Visit& visit) {
    BITKILN_UNROLL
    for (int i = 0; i < kOwnChains; ++i) {
      const int chain = i * kChainsAtOnce + threadIdx.x / Columns::kColumnLanes;
      if (kPairs % kChainsAtOnce == 0 || chain < kPairs) visit(i, chain);
    }
  }

  BITKILN_INLINE static Share chosen(bool first, const Share& a, const Share& b) {
    Share share;
    BITKILN_UNROLL
    for (int i = 0; i < Columns::kLaneRows; ++i) share.of[i] = first ? a.of[i] : b.of[i];
    return share;
  }

  // Doubles each walk until it has gone round. The half of a cycle with its least column is kept.
  BITKILN_INLINE const Reach* follow_cycles(Reach* reaches) const {
    constexpr int kWalks = (kRounds - 1) * kStrip;
    static_assert(2 * kWalks <= kRows * kStrip, "both lists fit in a tile");
    for (u32 i = threadIdx.x; i < kWalks; i += kThreads) {
      const u32 round = i / kStrip;
      const u32 partner = turns_.of_column(round, Columns::offset_of(i % kStrip)).second;
      const u32 next = Columns::name_of(turns_.of_column(round + 1, partner).second);
      reaches[i] = {static_cast<unsigned short>(round * kStrip + next),
                    static_cast<unsigned short>(i)};
    }
    Reach* doubled = reaches + kWalks;
    BITKILN_ROLLED
    for (int length = 1; length < kRotation.group / 2; length *= 2) {
      __syncthreads();
      for (int i = threadIdx.x; i < kWalks; i += kThreads) {
        const Reach own = reaches[i];
        const Reach rest = reaches[own.end];
        doubled[i] = {rest.end, own.least < rest.least ? own.least : rest.least};
      }
      Reach* const spare = reaches;
      reaches = doubled;
      doubled = spare;
    }
    __syncthreads();
    return reaches;
  }

  Link* links_;
  const Turns<kRows>& turns_;
};

}  // namespace bitkiln::cuda
