#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "base/context.hpp"
#include "weight/lowering/lowering.hpp"

namespace bitkiln {

enum class Activations : uint8_t { kExact, kInt8, kFp8 };

// Throws unless weights of this format can meet such activations.
void check_pairing(const MatrixFormat& format, Activations activations);

struct LayerOptions {
  Activations activations = Activations::kExact;
  bool batch_invariant = false;  // a row's result does not depend on the other rows or their number
  // The outputs are an MLP's gates, then its ups. No result changes, but a backend may pack each
  // gate beside its up, so that a decoder's multiplication can apply the activation itself.
  bool gate_and_up = false;

  bool operator==(const LayerOptions&) const = default;
};

// Sends each row of y through one expert of a stack of equal layers. A *route* is one such row.
struct Routing {
  // Each route's expert. -1 gives zeros; any other misfit is NaN on a GPU, and an error on a CPU.
  const void* ids = nullptr;
  DType id_dtype = DType::kI64;  // or kI32
  int64_t routes_per_row = 1;    // of x
  int64_t experts = 0;
  int64_t expert_stride = 0;  // bytes from one packed weight to the next; biases are contiguous
};

// One multiplication. All memory is the caller's, on the backend's kind of device, and the caller
// has checked the types and sizes.
struct Call {
  const std::byte* packed = nullptr;  // aligned to 64 bytes on a CPU, 256 on a GPU
  DType dtype = DType::kF16;          // of x and y: kF16, kBF16 or, on a CPU, kF32
  int64_t rows = 0;                   // at least 1

  const void* x = nullptr;  // [rows, in_features], aligned only to its element
  int64_t x_stride = 0;     // elements from one row to the next; any value from 0 up
  void* y = nullptr;        // [rows, out_features], contiguous, aligned only to its element

  const void* bias = nullptr;      // [out_features], or null
  DType bias_dtype = DType::kF32;  // kF16, kBF16 or kF32

  std::byte* workspace = nullptr;  // workspace_bytes(*this), aligned as `packed` is, uninitialised

  Context context = {};
  // No kernel still in flight writes `packed`, so it may be read before the previous kernel ends.
  bool weights_settled = false;

  const Routing* routing = nullptr;  // if given, `rows` counts routes
  const std::byte* codes = nullptr;  // of a foreign matrix, whose `packed` holds all but them
};

// The layout and the kernels of one blueprint on one kind of device. It holds no weights, so equal
// layers share one, and any number of threads may use it at once.
class Backend {
 public:
  virtual ~Backend() = default;

  // These three concern the bytes from Blueprint::matrix_offset on, in host memory. pack() writes
  // every one of them.
  virtual int64_t matrix_bytes() const = 0;
  virtual void pack(const Matrix& matrix, std::byte* bytes, const Threads& threads) const = 0;
  virtual Matrix unpack(const std::byte* bytes, const Threads& threads) const = 0;

  // Reads every field of `call` but its workspace.
  virtual int64_t workspace_bytes(const Call& call) const = 0;
  virtual void multiply(const Call& call) const = 0;

  // Compiles and loads whatever a call with any number of rows will need.
  virtual void prepare(DType dtype, int device) const = 0;

  // The same for calls with a Routing.
  virtual void prepare_routed(DType dtype, int device) const { prepare(dtype, device); }

  // Which kernel runs for this many rows.
  virtual std::string explain(int64_t rows, DType dtype, int device) const = 0;
};

}  // namespace bitkiln
