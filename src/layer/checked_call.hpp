#pragma once

#include "layer/layer_type.hpp"
#include "layer/views.hpp"

namespace bitkiln {

// Returns how many weights the tensor holds.
int64_t check_packed_weights(const LayerType& type, const bitkiln_tensor& weights, bool is_stack);

// The one check of a multiplication's arguments, whoever owns the weights. It allocates nothing.
class CheckedCall {
 public:
  // `ids` is null for a layer, and `given` for the defaults. A gated y has half of the outputs.
  CheckedCall(const bitkiln_packed& packed, const bitkiln_tensor* x, const bitkiln_tensor* ids,
              const bitkiln_tensor* y, const bitkiln_call* given, bool is_gated = false);
  CheckedCall(const CheckedCall&) = delete;
  CheckedCall& operator=(const CheckedCall&) = delete;

  bool has_rows() const { return call_.rows > 0; }
  // With room to align whatever address the caller gives.
  int64_t workspace_bytes() const;
  void multiply();

  const LayerType& type() const { return type_; }
  // The call with the caller's workspace, or else with `own`, which has workspace_bytes().
  const Call& with_workspace(std::byte* own = nullptr);

 private:
  const LayerType& type_;
  bitkiln_call given_;
  CallerThreads threads_;
  Routing routing_;
  Call call_;
};

}  // namespace bitkiln
