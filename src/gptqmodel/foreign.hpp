#pragma once

#include <functional>

#include "backend/backend.hpp"
#include "cuda/linear/packing.hpp"
#include "gptqmodel/jobs.hpp"

// Multiplies by a foreign matrix (see kernels/foreign_matrix.hpp). Its tables, and its codes unless
// they are in records already, are arranged in workspace, where the usual kernels read them.
namespace bitkiln::cuda {

// y = after(before(x) · W) + bias. Every vector is optional.
struct ForeignProduct {
  ForeignFormat format;
  ForeignMatrix matrix;
  const int* sources = nullptr;  // row k of W meets entry sources[k] of x
  ForeignTable channel_factors;
  float channel_gain = 1;  // multiplies those
  ForeignTable bias;

  // These come together, with Hadamard transforms of 128 between them and the matrix, as in EXL3.
  ForeignTable input_scales;
  ForeignTable output_scales;

  static constexpr int kHadamardBlock = 128;
};

// The memory must serve work that is put on the context's stream before the call returns.
using Allocate = std::function<std::byte*(int64_t bytes)>;

// Takes the type, the rows, x and y from `call`. The caller has checked every size.
void multiply_foreign(const ForeignProduct& product, Call call, const Context& context,
                      const Allocate& allocate);

// The same sum written plainly, which is what runs if the context is the host. It is slow.
void multiply_foreign_on_host(const ForeignProduct& product, const Call& call,
                              const Threads& threads);

// How a product is staged: side tables, tables and normalizers as in a packed weight, then the bias
// and the codes.
class ForeignStage {
 public:
  explicit ForeignStage(const ForeignProduct& product);

  const Blueprint& blueprint() const { return blueprint_; }
  const PackedMatrix& matrix() const { return matrix_; }
  int64_t bytes() const { return bytes_; }

  // Fills `memory`, and points `call` at what it holds.
  void fill(const ForeignProduct& product, std::byte* memory, const Context& context, bool overlaps,
            Call& call) const;

 private:
  Blueprint blueprint_;
  PackedMatrix matrix_;
  int64_t bias_offset_;
  int64_t codes_offset_;
  int64_t bytes_;
};

}  // namespace bitkiln::cuda
