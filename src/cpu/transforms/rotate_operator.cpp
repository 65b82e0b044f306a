#include <algorithm>
#include <numeric>
#include <vector>

#include "base/error.hpp"
#include "cpu/runtime/worker_floats.hpp"
#include "cpu/runtime/workers.hpp"
#include "cpu/transforms/operators.hpp"

// Pairs are scattered along a row, so kTile rows are transposed: an entry of them all is then a
// vector, and a rotation is plain arithmetic on two vectors.
namespace bitkiln::cpu {
namespace {

void check_pairs(const RotateCall& call) {
  std::vector<int64_t> last_seen_at(call.group, -1);
  for (int64_t first = 0; first < call.rounds * call.length; first += call.group) {
    for (int64_t i = first; i < first + call.group; ++i) {
      const int16_t entry = call.pairs[i];
      if (entry < 0 || entry >= call.group || last_seen_at[entry] >= first) {
        fail("pairs[{}, {}] is {}, but each group must hold each of 0 to {} once", i / call.length,
             i % call.length, entry, call.group - 1);
      }
      last_seen_at[entry] = i;
    }
  }
}

// Whole groups of consecutive columns, of up to kTile rows.
struct Patch {
  int64_t row;
  int64_t rows;
  int64_t column;
  int64_t columns;
};

class Rotation {
 public:
  Rotation(const Kernels& kernels, const RotateCall& call)
      : kernels_(kernels),
        call_(call),
        angles_(call.rounds * call.length / 2),
        tables_(1, 2 * angles_ + call.length) {
    check_pairs(call);
    kernels.rows->load(call.angles.dtype, call.angles.data, angles_, sines());
    kernels.transforms->sines_and_cosines(sines(), angles_, cosines());
    if (call.channel_scales) {
      kernels.rows->load(call.channel_scales.dtype, call.channel_scales.data, call.length,
                         scales());
    }
  }

  // A patch is as wide as keeps a few tiles in the first-level cache.
  int64_t width() const { return std::min(call_.length, round_up(128, call_.group)); }
  int64_t strips() const { return ceil_div(call_.length, width()); }
  int64_t stride() const { return round_up(width(), kTile); }
  int64_t tile_floats() const { return stride() * kTile; }

  Patch patch(int64_t band, int64_t strip) const {
    return {band * kTile, std::min<int64_t>(kTile, call_.rows - band * kTile), strip * width(),
            std::min(width(), call_.length - strip * width())};
  }

  // Fills rows[kTile][stride()], with zeros beyond the patch.
  void load(const Reals& source, const Patch& patch, float* rows) const {
    if (patch.rows < kTile || patch.columns < stride()) std::fill_n(rows, tile_floats(), 0.0F);
    for (int64_t r = 0; r < patch.rows; ++r) {
      kernels_.rows->load(source.dtype, source.at(offset(patch, r)), patch.columns,
                          rows + r * stride());
    }
  }

  void store(const float* rows, const Patch& patch, const Reals& destination) const {
    for (int64_t r = 0; r < patch.rows; ++r) {
      kernels_.rows->store(rows + r * stride(), patch.columns, destination.dtype,
                           destination.at(offset(patch, r)));
    }
  }

  void scale(float* rows, const Patch& patch) const {
    for (int64_t r = 0; call_.channel_scales && r < patch.rows; ++r) {
      kernels_.rows->multiply(rows + r * stride(), patch.columns, scales() + patch.column);
    }
  }

  void to_tile(const float* rows, float* tile) const {
    for (int64_t c = 0; c < stride(); c += kTile) {
      kernels_.transforms->transpose(rows + c, stride(), tile + c * kTile, kTile);
    }
  }

  void to_rows(const float* tile, float* rows) const {
    for (int64_t c = 0; c < stride(); c += kTile) {
      kernels_.transforms->transpose(tile + c * kTile, kTile, rows + c, stride());
    }
  }

  // Leaves the patch of the result in `tile`.
  void forward(const Patch& patch, float* rows, float* tile) const {
    load(call_.x, patch, rows);
    scale(rows, patch);
    to_tile(rows, tile);
    for (int64_t round = 0; round < call_.rounds; ++round) {
      kernels_.transforms->rotate(round_of(patch, round), tile);
    }
  }

  RotationRound round_of(const Patch& patch, int64_t round) const {
    const int64_t first = round * call_.length + patch.column;
    return {call_.pairs + first, cosines() + first / 2, sines() + first / 2, patch.columns,
            call_.group};
  }

 private:
  float* sines() const { return tables_.of(0); }
  float* cosines() const { return sines() + angles_; }
  float* scales() const { return cosines() + angles_; }
  int64_t offset(const Patch& patch, int64_t r) const {
    return (patch.row + r) * call_.length + patch.column;
  }

  const Kernels& kernels_;
  const RotateCall& call_;
  int64_t angles_;
  WorkerFloats tables_;
};

// One worker's sums over the rows of one strip of columns.
class StripGradients {
 public:
  static int64_t floats(const Rotation& rotation, const RotateCall& call) {
    return (4 + ceil_div(call.rounds, 2)) * rotation.tile_floats();
  }

  StripGradients(const Kernels& kernels, const Rotation& rotation, const RotateCall& call,
                 float* scratch)
      : kernels_(kernels),
        rotation_(rotation),
        call_(call),
        rows_(scratch),
        values_(rows_ + rotation.tile_floats()),
        gradients_(values_ + rotation.tile_floats()),
        scale_sums_(gradients_ + rotation.tile_floats()) {
    std::fill(scale_sums_, scratch + floats(rotation, call), 0.0F);
  }

  void add(const Patch& patch, const RotateGradients& out) const {
    rotation_.forward(patch, rows_, values_);
    rotation_.load(out.y, patch, rows_);
    rotation_.to_tile(rows_, gradients_);
    for (int64_t round = call_.rounds; round-- > 0;) {
      kernels_.transforms->unrotate(rotation_.round_of(patch, round), values_, gradients_,
                                    angle_sums(round));
    }
    rotation_.to_rows(gradients_, rows_);
    if (call_.channel_scales) {
      rotation_.load(call_.x, patch, values_);
      kernels_.rows->multiply(values_, rotation_.tile_floats(), rows_);
      kernels_.rows->add(scale_sums_, rotation_.tile_floats(), values_);
    }
    rotation_.scale(rows_, patch);
    rotation_.store(rows_, patch, out.x);
  }

  void write(const Patch& strip, const RotateGradients& out) const {
    const int64_t pairs = strip.columns / 2;
    for (int64_t round = 0; round < call_.rounds; ++round) {
      for (int64_t i = 0; i < pairs; ++i) {
        const float* lanes = angle_sums(round) + i * kTile;
        rows_[i] = std::accumulate(lanes, lanes + kTile, 0.0F);
      }
      kernels_.rows->store(rows_, pairs, out.angles.dtype,
                           out.angles.at((round * call_.length + strip.column) / 2));
    }
    if (!call_.channel_scales) return;
    for (int64_t r = 1; r < kTile; ++r) {
      kernels_.rows->add(scale_sums_, strip.columns, scale_sums_ + r * rotation_.stride());
    }
    kernels_.rows->store(scale_sums_, strip.columns, out.channel_scales.dtype,
                         out.channel_scales.at(strip.column));
  }

 private:
  float* angle_sums(int64_t round) const {
    return scale_sums_ + (2 + round) * rotation_.tile_floats() / 2;
  }

  const Kernels& kernels_;
  const Rotation& rotation_;
  const RotateCall& call_;
  float* rows_;
  float* values_;
  float* gradients_;
  float* scale_sums_;  // [kTile][stride], then each round's [stride / 2][kTile] for the angles
};

}  // namespace

void rotate(const Kernels& kernels, const RotateCall& call, const Reals& y,
            const Threads& threads) {
  const Rotation rotation(kernels, call);
  const int64_t strips = rotation.strips();
  const int64_t patches = ceil_div(call.rows, kTile) * strips;
  const int64_t grain = rows_per_claim(rotation.tile_floats());
  const int workers = useful_workers(threads, patches, grain);
  const WorkerFloats scratch(workers, 2 * rotation.tile_floats());
  share_out(threads, workers, patches, grain, [&](int64_t index, int64_t worker) {
    const Patch patch = rotation.patch(index / strips, index % strips);
    float* rows = scratch.of(worker);
    float* tile = rows + rotation.tile_floats();
    rotation.forward(patch, rows, tile);
    rotation.to_rows(tile, rows);
    rotation.store(rows, patch, y);
  });
}

void rotate_backward(const Kernels& kernels, const RotateCall& call,
                     const RotateGradients& gradients, const Threads& threads) {
  const Rotation rotation(kernels, call);
  const int workers = useful_workers(threads, rotation.strips(), 1);
  const WorkerFloats scratch(workers, StripGradients::floats(rotation, call));
  share_out(threads, workers, rotation.strips(), 1, [&](int64_t strip, int64_t worker) {
    const StripGradients sums(kernels, rotation, call, scratch.of(worker));
    for (int64_t band = 0; band * kTile < call.rows; ++band) {
      sums.add(rotation.patch(band, strip), gradients);
    }
    sums.write(rotation.patch(0, strip), gradients);
  });
}

}  // namespace bitkiln::cpu
