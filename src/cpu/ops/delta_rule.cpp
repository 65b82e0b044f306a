#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.hpp"
#include "cpu/ops/operations.hpp"

namespace bitkiln::cpu {
namespace {

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Takes one value head of one sequence through the step's tokens.
class Head {
 public:
  static int64_t scratch_floats(const ops::DeltaRuleSettings& settings) {
    return (3 * settings.taps + 3) * (2 * settings.key_dim + settings.value_dim);
  }

  Head(const Program& program, const ops::DeltaRule& op, int64_t item, float* scratch)
      : program_(program),
        kernels_(*program.kernels.elements),
        op_(op),
        settings_(op.settings),
        item_(item),
        head_(item % settings_.value_heads),
        channels_(2 * settings_.key_dim + settings_.value_dim),
        taps_(scratch),
        inputs_(taps_ + settings_.taps * channels_),
        mixed_(inputs_ + settings_.taps * channels_),
        spare_(mixed_ + channels_) {
    const int64_t key_dim = settings_.key_dim;
    const int64_t key_head = head_ / (settings_.value_heads / settings_.key_heads);
    const int64_t key_width = settings_.key_heads * key_dim;
    parts_ = {{{key_head * key_dim, 0, key_dim},
               {key_width + key_head * key_dim, key_dim, key_dim},
               {2 * key_width + head_ * settings_.value_dim, 2 * key_dim, settings_.value_dim}}};
  }

  void run() const {
    const int64_t sequence = item_ / settings_.value_heads;
    const int64_t kept = (settings_.taps - 1) * channels_;
    std::byte* history = program_.at(op_.cache.history, item_ * kept);
    load_taps();
    program_.load(history, kept, inputs_);
    for (int64_t token = 0; token < program_.step.tokens; ++token) {
      const int64_t row = sequence * program_.step.tokens + token;
      if (program_.slot_of(row) < program_.step.sequences.starts[sequence]) {
        std::fill_n(inputs_ + kept, channels_, 0.0F);
      } else {
        for (const Part& part : parts_) {
          program_.load(program_.at(op_.qkv, row, part.column), part.count,
                        inputs_ + kept + part.channel);
        }
      }
      convolve();
      std::copy_n(inputs_ + channels_, kept, inputs_);
      update_state(row);
      write_output(row);
    }
    program_.store(inputs_, kept, history);
  }

 private:
  // The head's q, k or v: where it lies in a row of qkv, and among the head's own channels.
  struct Part {
    int64_t column;
    int64_t channel;
    int64_t count;
  };

  void load_taps() const {
    const int64_t taps = settings_.taps;
    for (const Part& part : parts_) {
      program_.load(settings_.convolution, part.column * taps, part.count * taps, spare_);
      for (int64_t tap = 0; tap < taps; ++tap) {
        float* own = taps_ + tap * channels_ + part.channel;
        for (int64_t i = 0; i < part.count; ++i) own[i] = spare_[i * taps + tap];
      }
    }
  }

  void convolve() const {
    std::fill_n(mixed_, channels_, 0.0F);
    for (int64_t tap = 0; tap < settings_.taps; ++tap) {
      kernels_.add_products(mixed_, channels_, taps_ + tap * channels_, inputs_ + tap * channels_);
    }
    kernels_.activate(mixed_, channels_, nullptr, Activation::kSilu, 0, 0);
    for (float* vector : {mixed_, mixed_ + settings_.key_dim}) {
      const float length = std::sqrt(kernels_.sum_of_squares(vector, settings_.key_dim) + 1e-6F);
      program_.kernels.rows->scale(vector, settings_.key_dim, 1 / length);
    }
  }

  // Leaves q · S in spare_. That is decay · q · (the old S) + (q · k) · change, so one pass over
  // the old state serves both q and k.
  void update_state(int64_t row) const {
    const auto of_head = [&](const Reals& array) {
      return load_float(array.dtype, array.data, head_);
    };
    const auto of_row = [&](const ops::Columns& array) {
      return load_float(program_.step.dtype, program_.at(array, row), head_);
    };
    const float decay = std::exp(-std::exp(of_head(settings_.a_log)) *
                                 softplus(of_row(op_.a) + of_head(settings_.dt_bias)));
    const float beta = 1 / (1 + std::exp(-of_row(op_.b)));

    const ProductKernels& products = *program_.kernels.products;
    const int64_t key_dim = settings_.key_dim;
    const int64_t value_dim = settings_.value_dim;
    float* state = op_.cache.state + item_ * key_dim * value_dim;
    const float* key = mixed_ + key_dim;
    float* change = mixed_ + 2 * key_dim;
    products.weighted_sums(
        {DType::kF32, state, mixed_, key_dim, 1, spare_, 2, value_dim, key_dim, false});
    kernels_.add_scaled(change, value_dim, -decay, spare_ + value_dim);
    program_.kernels.rows->scale(change, value_dim, beta);
    products.add_outer_product(state, key_dim, value_dim, decay, key, change);
    float overlap = 0;
    products.dot_products({DType::kF32, key, mixed_, &overlap, 1, 1, 1, key_dim});
    program_.kernels.rows->scale(spare_, value_dim, decay);
    kernels_.add_scaled(spare_, value_dim, overlap, change);
  }

  void write_output(int64_t row) const {
    const int64_t count = settings_.value_dim;
    float* gates = spare_ + count;
    program_.kernels.rows->scale(spare_, count,
                                 1 / std::sqrt(static_cast<float>(settings_.key_dim)));
    program_.normalize(settings_.norm, spare_, count, gates);
    program_.load(program_.at(op_.z, row, head_ * count), count, gates);
    kernels_.activate(gates, count, spare_, Activation::kSilu, 0, 0);
    program_.store(gates, count, program_.at(op_.y, (row * settings_.value_heads + head_) * count));
  }

  const Program& program_;
  const ElementKernels& kernels_;
  const ops::DeltaRule& op_;
  const ops::DeltaRuleSettings& settings_;
  int64_t item_;
  int64_t head_;
  int64_t channels_;
  std::array<Part, 3> parts_;
  float* taps_;    // [taps][channels]
  float* inputs_;  // the same; the current token's are last
  float* mixed_;   // q, k and v
  float* spare_;   // for (taps + 2) · channels floats
};

}  // namespace

void add(Program& program, const ops::DeltaRule& op) {
  const ops::DeltaRuleSettings& settings = op.settings;
  program.require_scratch(Head::scratch_floats(settings));
  program.add_stage(text("delta rule, {} heads of {}x{}", settings.value_heads, settings.key_dim,
                         settings.value_dim),
                    program.step.sequences.batch * settings.value_heads,
                    [&program, &op](int64_t first, int64_t end, float* scratch) {
                      for (int64_t item = first; item < end; ++item)
                        Head(program, op, item, scratch).run();
                    });
}

}  // namespace bitkiln::cpu
