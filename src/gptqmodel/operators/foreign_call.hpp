#pragma once

#include <initializer_list>
#include <string_view>

#include "base/error.hpp"
#include "gptqmodel/exported.hpp"
#include "gptqmodel/operators/stand_in.hpp"

// From an operator's tensors to a foreign matrix (see cuda/kernels/foreign_matrix.hpp), and back.
namespace bitkiln::torch_ops::gptqmodel {

using cuda::ChannelOrder;
using cuda::CodeOrder;

// Describes a matrix piece by piece, and checks each tensor against what it knows so far. A tensor
// that is not contiguous is replaced with a copy. All must outlive the last call.
class Foreign {
 public:
  Foreign(int64_t columns, int64_t channels, bitkiln_device device);

  // Each code stands for itself less `zero_point`, unless there are zero points.
  void set_codes(CodeOrder order, int64_t bits, int zero_point, const TorchTensor& words);
  void set_gptq_codes(const TorchTensor& words, int64_t bits, std::string_view name);
  void set_awq_codes(TorchTensor& words, int64_t bits, std::string_view name);
  void set_prepacked_codes(TorchTensor& words, int64_t bits, int zero_point, std::string_view name);

  // Comes before the tables. −1 means one group.
  void set_group_size(int64_t group_size);
  // The same, where only the tables' length tells it.
  void set_groups_from(const TorchTensor& scales, std::string_view name);
  int64_t groups() const;

  // These have a row for each group, and may have more rows than that if `padded`.
  void set_scales(TorchTensor& scales, ChannelOrder order, std::string_view name,
                  bool padded = false);
  void set_offsets(TorchTensor& offsets, std::string_view name, bool padded = false);
  void set_awq_zero_points(TorchTensor& words, ChannelOrder order, std::string_view name);

  // Floats of any shape.
  cuda::ForeignTable vector(TorchTensor& values, int64_t count, ChannelOrder order,
                            std::string_view name) const;

  // An extent of −1 matches any.
  void expect(TorchTensor& tensor, std::string_view name, std::initializer_list<DType> dtypes,
              std::initializer_list<int64_t> shape) const;

  // int32 records, for set_prepacked_codes. Their row j is row column_of_slot[j], if that is given.
  TorchTensor prepack(const TorchTensor& column_of_slot) const;

  // Writes W as [K, N] or, transposed, as [N, K].
  void expand(void* out, DType dtype, bool transposed = false) const;

  // x [..., K] times W, into a new tensor or into `y`, which may be of any float type.
  TorchTensor multiply(TorchTensor& x, std::string_view name) const;
  void multiply_into(TorchTensor& x, std::string_view name, const TorchTensor& y,
                     std::string_view y_name) const;

  cuda::ForeignProduct product;

 private:
  void check_tensor(const TorchTensor& tensor, std::string_view name,
                    std::initializer_list<DType> dtypes,
                    std::initializer_list<int64_t> shape) const;
  cuda::ForeignTable table(TorchTensor& values, ChannelOrder order, std::string_view name,
                           bool padded) const;

  bitkiln_device device_;
};

// torch's stream or threads.
Context context_of(bitkiln_device device);

// An extent of a matrix.
int64_t extent(const TorchTensor& matrix, size_t axis, std::string_view name);

// The last extent.
int64_t width(const TorchTensor& rows, std::string_view name);

inline bool is_given(const TorchTensor& tensor) { return tensor && tensor.size() > 0; }

// Codes in a word. Throws unless `bits` is 4 or 8.
int64_t codes_per_word(int64_t bits);

// One of vLLM's ScalarType ids, if it is an unsigned integer of 4 or 8 bits.
struct CodeType {
  int bits;
  int zero_point;

  CodeType(int64_t id, std::string_view name);
};

}  // namespace bitkiln::torch_ops::gptqmodel
