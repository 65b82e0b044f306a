// The C API of bitkiln.h with owning types and exceptions. It needs C++17.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bitkiln/bitkiln.h"

// The inline namespace keeps these names apart from the library's inner ones.
namespace bitkiln {
inline namespace v1 {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A checkpoint, a configuration or a saved weight that cannot be read.
class FormatError : public Error {
 public:
  using Error::Error;
};

namespace detail {

inline void check(bitkiln_status status) {
  if (status == BITKILN_FORMAT_ERROR) throw FormatError(bitkiln_last_error());
  if (status != BITKILN_OK) throw Error(bitkiln_last_error());
}

// Calls a function whose last argument receives a handle, and owns that.
template <class Handle, class Function, class... Arguments>
std::shared_ptr<const Handle> make(void (*free)(Handle*), Function function,
                                   Arguments... arguments) {
  Handle* handle = nullptr;
  check(function(arguments..., &handle));
  return std::shared_ptr<Handle>(handle, free);
}

}  // namespace detail

inline constexpr bitkiln_device kCpu{BITKILN_CPU, 0};
constexpr bitkiln_device gpu(int32_t index = 0) { return {BITKILN_CUDA, index}; }

// The caller's memory. Without strides, it is contiguous.
class TensorView {
 public:
  TensorView(const void* data, bitkiln_dtype dtype, std::vector<int64_t> shape,
             bitkiln_device device = kCpu, std::vector<int64_t> strides = {})
      : data_(const_cast<void*>(data)),
        dtype_(dtype),
        device_(device),
        shape_(std::move(shape)),
        strides_(std::move(strides)) {
    if (!strides_.empty() && strides_.size() != shape_.size()) {
      throw Error("a tensor needs one stride for each dimension, or none");
    }
  }

  // Valid while this view lives.
  bitkiln_tensor get() const {
    return {data_,  device_,       static_cast<int32_t>(shape_.size()),
            dtype_, shape_.data(), strides_.empty() ? nullptr : strides_.data()};
  }

 private:
  void* data_;
  bitkiln_dtype dtype_;
  bitkiln_device device_;
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
};

// Copies of a Weight, a Linear, an Experts or a Checkpoint share one immutable object.
class Weight {
 public:
  static Weight from_tensors(const std::vector<std::pair<std::string, TensorView>>& tensors,
                             const std::string& config, const std::string& module = "layer") {
    std::vector<const char*> names;
    std::vector<bitkiln_tensor> views;
    for (const auto& [name, view] : tensors) {
      names.push_back(name.c_str());
      views.push_back(view.get());
    }
    return made_by(bitkiln_weight_from_tensors, names.data(), views.data(),
                   static_cast<int64_t>(views.size()), config.c_str(), module.c_str());
  }

  static Weight from_float(const TensorView& matrix, const TensorView* bias = nullptr,
                           int32_t bits = 4, int64_t group_size = 128, bool symmetric = true,
                           const bitkiln_threads* threads = nullptr) {
    const bitkiln_tensor matrix_view = matrix.get();
    const bitkiln_tensor bias_view = bias ? bias->get() : bitkiln_tensor{};
    return made_by(bitkiln_weight_from_float, &matrix_view, bias ? &bias_view : nullptr, bits,
                   group_size, symmetric, threads);
  }

  static Weight load(std::string_view saved) {
    return made_by(bitkiln_weight_load, saved.data(), static_cast<int64_t>(saved.size()));
  }

  static Weight concat(const std::vector<Weight>& parts) {
    return made_by(bitkiln_weight_concat, handles_of(parts).data(),
                   static_cast<int64_t>(parts.size()));
  }

  int64_t in_features() const { return bitkiln_weight_in_features(get()); }
  int64_t out_features() const { return bitkiln_weight_out_features(get()); }

  Weight shard(int32_t dim, int64_t start, int64_t stop,
               const bitkiln_threads* threads = nullptr) const {
    return made_by(bitkiln_weight_shard, get(), dim, start, stop, threads);
  }

  void dequantize(const TensorView& dense, const bitkiln_threads* threads = nullptr) const {
    const bitkiln_tensor view = dense.get();
    detail::check(bitkiln_weight_dequantize(get(), &view, threads));
  }

  std::string save() const {
    std::string saved;
    const auto append = [](void* context, const void* bytes, int64_t size) {
      static_cast<std::string*>(context)->append(static_cast<const char*>(bytes), size);
    };
    detail::check(bitkiln_weight_save(get(), append, &saved));
    return saved;
  }

  const bitkiln_weight* get() const { return handle_.get(); }

 private:
  friend class Checkpoint;
  friend class Experts;
  friend class Linear;

  Weight() = default;

  static std::vector<const bitkiln_weight*> handles_of(const std::vector<Weight>& weights) {
    std::vector<const bitkiln_weight*> handles;
    handles.reserve(weights.size());
    for (const Weight& weight : weights) handles.push_back(weight.get());
    return handles;
  }

  template <class Function, class... Arguments>
  static Weight made_by(Function function, Arguments... arguments) {
    Weight weight;
    weight.handle_ = detail::make(bitkiln_weight_free, function, arguments...);
    return weight;
  }

  std::shared_ptr<const bitkiln_weight> handle_;
};

class Linear {
 public:
  explicit Linear(const Weight& weight, bitkiln_device device = kCpu,
                  const bitkiln_options& options = {}, const bitkiln_threads* threads = nullptr)
      : handle_(detail::make(bitkiln_linear_free, bitkiln_linear_create, weight.get(), device,
                             &options, threads)) {}

  int64_t in_features() const { return bitkiln_linear_in_features(get()); }
  int64_t out_features() const { return bitkiln_linear_out_features(get()); }
  int64_t nbytes() const { return bitkiln_linear_nbytes(get()); }

  int64_t workspace_bytes(const TensorView& x, const TensorView& y,
                          const bitkiln_call& call = {}) const {
    const bitkiln_tensor x_view = x.get();
    const bitkiln_tensor y_view = y.get();
    int64_t bytes = 0;
    detail::check(bitkiln_linear_workspace_bytes(get(), &x_view, &y_view, &call, &bytes));
    return bytes;
  }

  void forward(const TensorView& x, const TensorView& y, const bitkiln_call& call = {}) const {
    const bitkiln_tensor x_view = x.get();
    const bitkiln_tensor y_view = y.get();
    detail::check(bitkiln_linear_forward(get(), &x_view, &y_view, &call));
  }

  void prepare(bitkiln_dtype dtype) const { detail::check(bitkiln_linear_prepare(get(), dtype)); }

  std::string explain(int64_t rows, bitkiln_dtype dtype) const {
    const char* explanation = nullptr;
    detail::check(bitkiln_linear_explain(get(), rows, dtype, &explanation));
    return explanation;
  }

  Weight weight(const bitkiln_threads* threads = nullptr) const {
    return Weight::made_by(bitkiln_linear_weight, get(), threads);
  }

  const bitkiln_linear* get() const { return handle_.get(); }

 private:
  std::shared_ptr<const bitkiln_linear> handle_;
};

class Experts {
 public:
  explicit Experts(const std::vector<Weight>& weights, bitkiln_device device = kCpu,
                   const bitkiln_options& options = {}, const bitkiln_threads* threads = nullptr)
      : handle_(detail::make(bitkiln_experts_free, bitkiln_experts_create,
                             Weight::handles_of(weights).data(),
                             static_cast<int64_t>(weights.size()), device, &options, threads)) {}

  int64_t nbytes() const { return bitkiln_experts_nbytes(get()); }

  int64_t workspace_bytes(const TensorView& x, const TensorView& ids, const TensorView& y,
                          const bitkiln_call& call = {}) const {
    const bitkiln_tensor views[] = {x.get(), ids.get(), y.get()};
    int64_t bytes = 0;
    detail::check(
        bitkiln_experts_workspace_bytes(get(), &views[0], &views[1], &views[2], &call, &bytes));
    return bytes;
  }

  void forward(const TensorView& x, const TensorView& ids, const TensorView& y,
               const bitkiln_call& call = {}) const {
    const bitkiln_tensor views[] = {x.get(), ids.get(), y.get()};
    detail::check(bitkiln_experts_forward(get(), &views[0], &views[1], &views[2], &call));
  }

  void prepare(bitkiln_dtype dtype) const { detail::check(bitkiln_experts_prepare(get(), dtype)); }

  const bitkiln_experts* get() const { return handle_.get(); }

 private:
  std::shared_ptr<const bitkiln_experts> handle_;
};

class Checkpoint {
 public:
  explicit Checkpoint(const std::string& path)
      : handle_(detail::make(bitkiln_checkpoint_free, bitkiln_checkpoint_open, path.c_str())) {}

  std::vector<std::string> modules() const {
    std::vector<std::string> names;
    for (int64_t i = 0; i < bitkiln_checkpoint_module_count(get()); ++i) {
      names.emplace_back(bitkiln_checkpoint_module_name(get(), i));
    }
    return names;
  }

  Weight weight(const std::string& module) const {
    return Weight::made_by(bitkiln_checkpoint_weight, get(), module.c_str());
  }

  Weight shard(const std::string& module, int32_t dim, int64_t start, int64_t stop,
               const bitkiln_threads* threads = nullptr) const {
    return Weight::made_by(bitkiln_checkpoint_shard, get(), module.c_str(), dim, start, stop,
                           threads);
  }

  const bitkiln_checkpoint* get() const { return handle_.get(); }

 private:
  std::shared_ptr<const bitkiln_checkpoint> handle_;
};

inline void hadamard(const TensorView& x, const TensorView& y, float scale = 1,
                     int32_t multiple = 1, bool transposed = false, const bitkiln_call& call = {}) {
  const bitkiln_tensor views[] = {x.get(), y.get()};
  detail::check(bitkiln_hadamard(&views[0], scale, multiple, transposed, &views[1], &call));
}

inline void hadamard_rotation(const TensorView& x, const TensorView& y, bool transposed = false,
                              const bitkiln_call& call = {}) {
  const bitkiln_tensor views[] = {x.get(), y.get()};
  detail::check(bitkiln_hadamard_rotation(&views[0], transposed, &views[1], &call));
}

inline void rotate(const TensorView& x, const TensorView& y, const TensorView& pairs,
                   const TensorView& theta, const TensorView* channel_scales = nullptr,
                   int64_t group_size = 128, const bitkiln_call& call = {}) {
  const bitkiln_tensor views[] = {x.get(), pairs.get(), theta.get(), y.get()};
  const bitkiln_tensor scales = channel_scales ? channel_scales->get() : bitkiln_tensor{};
  detail::check(bitkiln_rotate(&views[0], &views[1], &views[2], channel_scales ? &scales : nullptr,
                               group_size, &views[3], &call));
}

}  // namespace v1
}  // namespace bitkiln
