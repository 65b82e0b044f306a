#include <memory>
#include <mutex>
#include <unordered_map>

#include "gptqmodel/operators/stand_in.hpp"
#include "torch/packed_call.hpp"

// Both ExLlamaV2 extensions. make_q_matrix is in the Python package, since a handle must close when
// its weight is freed, and the stable ABI has no weak references.
namespace bitkiln::torch_ops::gptqmodel {
namespace {

struct Matrix {
  bitkiln_layer_type type;
  TorchTensor packed;
};

// A handle is never reused, so a stale one cannot reach another layer's matrix.
class Handles {
 public:
  int64_t open(Matrix matrix) {
    const std::lock_guard lock(mutex_);
    matrices_.emplace(++last_, std::make_shared<const Matrix>(std::move(matrix)));
    return last_;
  }

  std::shared_ptr<const Matrix> find(int64_t handle) {
    const std::lock_guard lock(mutex_);
    const auto found = matrices_.find(handle);
    if (found == matrices_.end()) {
      fail(
          "{} is not the handle of a matrix: its q_weight has been freed or moved, or "
          "make_q_matrix never returned it",
          handle);
    }
    return found->second;
  }

  // The caller frees the result, which may take the GIL, after the lock is gone.
  std::shared_ptr<const Matrix> close(int64_t handle) {
    const std::lock_guard lock(mutex_);
    const auto node = matrices_.extract(handle);
    return node ? node.mapped() : nullptr;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<int64_t, std::shared_ptr<const Matrix>> matrices_;
  int64_t last_ = 0;
};

// Never destroyed: torch may be gone as the process exits.
Handles& handles() {
  static auto& instance = *new Handles;
  return instance;
}

// Nothing may still be writing `packed`.
void open_matrix(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor packed = TorchTensor::take(stack[0]);
  const auto type = to<int64_t>(stack[1]);
  stack[0] = from(handles().open({type, std::move(packed)}));
}

// force_cuda chooses between the original's two kernels.
void gemm_half_q_half(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  TorchTensor a = TorchTensor::take(stack[0]);
  const TorchTensor c = TorchTensor::take(stack[2]);
  const std::shared_ptr<const Matrix> matrix = handles().find(to<int64_t>(stack[1]));
  const bitkiln_layer_info info = info_of(matrix->type);
  const int64_t rows = space_rows_evenly(a, info.in_features);
  const int64_t outputs = info.out_features;
  if (c.dtype() != a.dtype() || !same_device(c.device(), a.device()) || !c.is_contiguous() ||
      c.shape().empty() || c.shape().back() != outputs || c.size() != rows * outputs) {
    fail("c is {}, but must be contiguous [{}, {}] of the type and device of a ({})", c.describe(),
         rows, outputs, a.describe());
  }
  std::vector<int64_t> shape(a.shape().begin(), a.shape().end());
  shape.back() = outputs;
  bitkiln_tensor y = view_of(c);
  y.ndim = static_cast<int32_t>(shape.size());
  y.shape = shape.data();
  y.strides = nullptr;
  multiply({matrix->type, matrix->packed, TorchTensor(), true}, view_of(a), nullptr, y);
}

const StandIn kExllamav2StandIn("exllamav2", [] {
  define("gptqmodel_exllamav2",
         {{"gemm_half_q_half(Tensor a, int b, Tensor(a!) c, bool force_cuda=False) -> ()",
           gemm_half_q_half}});
});

const StandIn kForAwq("exllamav2_awq", [] {
  define("gptqmodel_exllamav2_awq",
         {{"gemm_half_q_half_awq(Tensor a, int b, Tensor(a!) c, bool force_cuda=False) -> ()",
           gemm_half_q_half}});
});

}  // namespace

// Not an operator, since a finalizer may run under any dispatch mode.
extern "C" BITKILN_API void bitkiln_private_close_q_matrix(int64_t handle) {
  handles().close(handle);
}

STABLE_TORCH_LIBRARY_FRAGMENT(bitkiln, library) {
  library.def("_open_q_matrix(Tensor packed, int layer_type) -> int")
      .impl("_open_q_matrix", &open_matrix);
}

}  // namespace bitkiln::torch_ops::gptqmodel
