#pragma once

#include "cuda/kernels/writer.cuh"

// Adds up the parts of a split K, always in the same order, so that a result depends neither on
// timing nor on its row's place in the tile.
//
// A warp's fragments are dealt to the teams in *rounds*: team t sums fragment round · teams + t
// through shared memory. Rank round % cluster then sums it across the cluster, so only one partial
// sum per thread block crosses that slow network.
namespace bitkiln::cuda {

constexpr int kMathThreads = kShape.math_warps() * kLanes;
constexpr int kMathBarrier = 1;
constexpr int kFragments = kShape.warp_fragments();
constexpr int kRounds = kShape.rounds();

BITKILN_INLINE void open_inbox() {
  init_barrier(inbox_barrier(), 1);
  publish_barriers();
}

// Sums may come before this, but cannot complete the barrier's phase without it.
BITKILN_INLINE void expect_sums() {
  const int kept = (kRounds - cluster_rank() + kShape.cluster - 1) / kShape.cluster;
  arrive_expecting(inbox_barrier(),
                   kept * kShape.math_warps() * (kShape.cluster - 1) * kShared.fragment_bytes);
}

struct Reducer {
  int team;
  bool has_sums;  // with one row, only every fourth lane has
  u32 mailboxes;  // [fragment][team], over the rings
  u32 inbox;      // [round / cluster][other rank]

  BITKILN_INLINE explicit Reducer(const Seat& seat) : team(seat.team) {
    const int lane = lane_index();
    const u32 base = shared_base() + 16 * (kShape.rows > 1 ? lane : lane / 4);
    has_sums = kShape.rows > 1 || computed_once(lane % 4) == 0;
    if constexpr (kShape.teams > 1) {
      mailboxes = computed_once(base + seat.warp * kRounds * kShape.teams * kShape.teams *
                                           kShared.fragment_bytes);
    }
    if constexpr (kShape.cluster > 1) {
      inbox = computed_once(base + kShared.inbox +
                            (team * kShape.team_warps + seat.warp) * kShared.warp_inbox_bytes);
    }
  }

  BITKILN_INLINE void finish(const MultiplyArguments& call, const Accumulator& warp,
                             const FragmentWriter& writer) const {
    if constexpr (kShape.teams > 1) {
      post_to_teams(warp);
    } else if constexpr (kEpilogue.scales_rows) {
      sync_threads(kMathBarrier, kMathThreads);  // the factors come from other warps
    }
    if constexpr (kShape.cluster > 1) {
      await_cluster();
      for_each_round([&](int rank) { return rank != cluster_rank(); },
                     [&](int round) { send(round, sum_teams(warp, round)); });
      await_phase<true>(inbox_barrier(), 0);
    }
    for_each_round([&](int rank) { return rank == cluster_rank(); },
                   [&](int round) {
                     const Fragment total = sum_ranks(round, sum_teams(warp, round));
                     writer.write(call, round * kShape.teams, team, total.sums);
                   });
  }

 private:
  struct Fragment {
    float sums[4];

    BITKILN_INLINE void add(const Fragment& other) {
      BITKILN_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += other.sums[i];
    }
  };

  static BITKILN_INLINE Fragment fragment_of(const Accumulator& warp, int index) {
    const float* sums = warp.sums[index / kRowGroups] + index % kRowGroups * 4;
    return {{sums[0], sums[1], sums[2], sums[3]}};
  }

  template <class Chosen, class Body>
  static BITKILN_INLINE void for_each_round(Chosen chosen_rank, Body body) {
    BITKILN_UNROLL
    for (int rank = 0; rank < kShape.cluster; ++rank) {
      if (!chosen_rank(rank)) continue;
      BITKILN_UNROLL
      for (int round = rank; round < kRounds; round += kShape.cluster) body(round);
    }
  }

  BITKILN_INLINE u32 mailbox(int fragment, int sender) const {
    return mailboxes + (fragment * kShape.teams + sender) * kShared.fragment_bytes;
  }

  BITKILN_INLINE u32 inbox_slot(int round, int sender) const {
    const int other = sender - (sender > round % kShape.cluster ? 1 : 0);
    return inbox + (round / kShape.cluster * (kShape.cluster - 1) + other) * kShared.fragment_bytes;
  }

  BITKILN_INLINE void post_to_teams(const Accumulator& warp) const {
    sync_threads(kMathBarrier, kMathThreads);  // until now the rings were in use
    BITKILN_UNROLL
    for (int index = 0; index < kFragments; ++index) {
      store_fragment_if(has_sums && index % kShape.teams != team, mailbox(index, team),
                        fragment_of(warp, index).sums);
    }
    sync_threads(kMathBarrier, kMathThreads);
  }

  // Registers cannot be indexed at run time, so the team's own part is chosen by comparisons.
  BITKILN_INLINE Fragment sum_teams(const Accumulator& warp, int round) const {
    const int first = round * kShape.teams;
    Fragment total = fragment_of(warp, first);
    if constexpr (kShape.teams > 1) {
      BITKILN_UNROLL
      for (int sender = 0; sender < kShape.teams; ++sender) {
        Fragment part = fragment_of(warp, min(first + sender, kFragments - 1));
        load_fragment_if(sender != team, part.sums, mailbox(first + team, sender));
        if (sender == 0) {
          total = part;
        } else {
          total.add(part);
        }
      }
    }
    return total;
  }

  BITKILN_INLINE void send(int round, const Fragment& part) const {
    const int owner = round % kShape.cluster;
    const u32 slot = address_in_rank(inbox_slot(round, cluster_rank()), owner);
    if (has_sums) send_fragment(slot, part.sums, address_in_rank(inbox_barrier(), owner));
  }

  BITKILN_INLINE Fragment sum_ranks(int round, const Fragment& own) const {
    Fragment total;
    BITKILN_UNROLL
    for (int sender = 0; sender < kShape.cluster; ++sender) {
      Fragment part = own;
      if (sender != round % kShape.cluster)
        load_fragment_if(true, part.sums, inbox_slot(round, sender));
      if (sender == 0) {
        total = part;
      } else {
        total.add(part);
      }
    }
    return total;
  }
};

}  // namespace bitkiln::cuda
