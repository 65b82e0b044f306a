#pragma once

#include "cuda/kernels/linear/writer.cuh"

// The split-K reduction. It adds partial sums in a fixed order, so that a result depends neither on
// timing nor on its row's place in the tile.
//
// A warp's fragments are dealt to the K slices in *rounds*: K slice t sums fragment round ·
// k_slices + t through shared memory. Rank round % cluster then sums it across the cluster, so only
// one partial sum per thread block crosses that slow network.
namespace bitkiln::cuda {

constexpr int kMathThreads = kShape.math_warps() * kLanes;
constexpr int kMathBarrier = 1;
constexpr int kFragments = kShape.warp_fragments();
constexpr int kRounds = kShape.rounds();

BITKILN_INLINE void init_cluster_barrier() {
  init_barrier(cluster_barrier(), 1);
  publish_barriers();
}

// Other ranks' sums may arrive earlier, but the mbarrier's phase cannot complete before this.
BITKILN_INLINE void expect_sums() {
  const int kept = (kRounds - cluster_rank() + kShape.cluster - 1) / kShape.cluster;
  arrive_expecting(cluster_barrier(),
                   kept * kShape.math_warps() * (kShape.cluster - 1) * kShared.fragment_bytes);
}

struct Reducer {
  int slice;
  bool has_sums;     // with one row, only every fourth lane holds any
  u32 slice_sums;    // [fragment][K slice], over the rings
  u32 cluster_sums;  // [round / cluster][other rank]

  BITKILN_INLINE explicit Reducer(const WarpPosition& position) : slice(position.slice) {
    const int lane = lane_index();
    const u32 base = shared_base() + 16 * (kShape.rows > 1 ? lane : lane / 4);
    has_sums = kShape.rows > 1 || computed_once(lane % 4) == 0;
    if constexpr (kShape.k_slices > 1) {
      slice_sums = computed_once(base + position.warp * kRounds * kShape.k_slices *
                                            kShape.k_slices * kShared.fragment_bytes);
    }
    if constexpr (kShape.cluster > 1) {
      cluster_sums =
          computed_once(base + kShared.cluster_sums +
                        (slice * kShape.slice_warps + position.warp) * kShared.warp_cluster_bytes);
    }
  }

  BITKILN_INLINE void finish(const MultiplyArguments& call, const Accumulator& warp,
                             const FragmentWriter& writer) const {
    if constexpr (kShape.k_slices > 1) {
      post_to_slices(warp);
    } else if constexpr (kEpilogue.scales_rows) {
      sync_threads(kMathBarrier, kMathThreads);  // the factors come from other warps
    }
    if constexpr (kShape.cluster > 1) {
      await_cluster();
      for_each_round([&](int rank) { return rank != cluster_rank(); },
                     [&](int round) { send(round, sum_slices(warp, round)); });
      await_phase<true>(cluster_barrier(), 0);
    }
    for_each_round([&](int rank) { return rank == cluster_rank(); },
                   [&](int round) {
                     const Fragment total = sum_ranks(round, sum_slices(warp, round));
                     writer.write(call, round * kShape.k_slices, slice, total.sums);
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
    return slice_sums + (fragment * kShape.k_slices + sender) * kShared.fragment_bytes;
  }

  BITKILN_INLINE u32 cluster_slot(int round, int sender) const {
    const int other = sender - (sender > round % kShape.cluster ? 1 : 0);
    return cluster_sums +
           (round / kShape.cluster * (kShape.cluster - 1) + other) * kShared.fragment_bytes;
  }

  BITKILN_INLINE void post_to_slices(const Accumulator& warp) const {
    sync_threads(kMathBarrier, kMathThreads);  // until now the rings were in use
    BITKILN_UNROLL
    for (int index = 0; index < kFragments; ++index) {
      store_fragment_if(has_sums && index % kShape.k_slices != slice, mailbox(index, slice),
                        fragment_of(warp, index).sums);
    }
    sync_threads(kMathBarrier, kMathThreads);
  }

  // Registers cannot be indexed at run time, so the K slice's own part is chosen by comparisons.
  BITKILN_INLINE Fragment sum_slices(const Accumulator& warp, int round) const {
    const int first = round * kShape.k_slices;
    Fragment total = fragment_of(warp, first);
    if constexpr (kShape.k_slices > 1) {
      BITKILN_UNROLL
      for (int sender = 0; sender < kShape.k_slices; ++sender) {
        Fragment part = fragment_of(warp, min(first + sender, kFragments - 1));
        load_fragment_if(sender != slice, part.sums, mailbox(first + slice, sender));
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
    const u32 slot = address_in_rank(cluster_slot(round, cluster_rank()), owner);
    if (has_sums) send_fragment(slot, part.sums, address_in_rank(cluster_barrier(), owner));
  }

  BITKILN_INLINE Fragment sum_ranks(int round, const Fragment& own) const {
    Fragment total;
    BITKILN_UNROLL
    for (int sender = 0; sender < kShape.cluster; ++sender) {
      Fragment part = own;
      if (sender != round % kShape.cluster)
        load_fragment_if(true, part.sums, cluster_slot(round, sender));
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
