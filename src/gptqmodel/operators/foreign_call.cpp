#include "gptqmodel/operators/foreign_call.hpp"

#include <algorithm>
#include <bit>

#include "layer/rows.hpp"
#include "torch/packed_call.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln::torch_ops::gptqmodel {
namespace {

const api::ForeignFunctions& library = api::bitkiln_private_foreign;

cuda::Real real_of(DType dtype) {
  if (dtype == DType::kF32) return cuda::Real::kF32;
  return dtype == DType::kF16 ? cuda::Real::kF16 : cuda::Real::kBF16;
}

void check_order(ChannelOrder order, int64_t channels, std::string_view name) {
  const int run = order == ChannelOrder::kOf64 ? 64 : order == ChannelOrder::kOf32 ? 32 : 1;
  if (channels % run != 0) {
    fail("{} is shuffled in runs of {}, but there are {} outputs", name, run, channels);
  }
}

void check_permutation(const TorchTensor& order) {
  const TorchTensor on_host = order.copy_to({BITKILN_CPU, 0});
  const std::span entries(static_cast<const int32_t*>(on_host.data()), on_host.size());
  for (const int32_t entry : entries) {
    if (entry < 0 || entry >= std::ssize(entries)) {
      fail("perm holds {}, but there are {} inputs", entry, entries.size());
    }
  }
}

}  // namespace

Foreign::Foreign(int64_t columns, int64_t channels, bitkiln_device device) : device_(device) {
  constexpr int64_t kMostWeights = int64_t{1} << 36;  // keeps every count of tasks in an int
  if (columns < 1 || channels < 1 || std::max(columns, channels) > kMaxFeatures ||
      columns * channels > kMostWeights) {
    fail("a layer cannot have {} inputs and {} outputs", columns, channels);
  }
  product.matrix.columns = product.matrix.group_size = static_cast<int>(columns);
  product.matrix.channels = static_cast<int>(channels);
}

void Foreign::check_tensor(const TorchTensor& tensor, std::string_view name,
                           std::initializer_list<DType> dtypes,
                           std::initializer_list<int64_t> shape) const {
  if (!tensor) fail("{} is missing", name);
  const auto matches = [](int64_t wanted, int64_t found) {
    return wanted == -1 || wanted == found;
  };
  if (std::ranges::count(dtypes, tensor.dtype()) > 0 && same_device(tensor.device(), device_) &&
      std::ranges::equal(shape, tensor.shape(), matches)) {
    return;
  }
  std::string types;
  for (const DType dtype : dtypes)
    types += text("{}{}", types.empty() ? "" : " or ", name_of(dtype));
  fail("{} is {}, but must be {} {} on {}, for {} inputs and {} outputs", name, tensor.describe(),
       types, describe(Shape(shape)), name_of_device(device_), product.matrix.columns,
       product.matrix.channels);
}

void Foreign::expect(TorchTensor& tensor, std::string_view name,
                     std::initializer_list<DType> dtypes,
                     std::initializer_list<int64_t> shape) const {
  check_tensor(tensor, name, dtypes, shape);
  if (!tensor.is_contiguous()) tensor = tensor.copy_to(device_);
}

void Foreign::set_codes(CodeOrder order, int64_t bits, int zero_point, const TorchTensor& words) {
  const uintptr_t alignment = order == CodeOrder::kRecords ? 16 : 4;
  if (reinterpret_cast<uintptr_t>(words.data()) % alignment != 0) {
    fail("the weight, {}, is not aligned to {} bytes", words.describe(), alignment);
  }
  product.format.order = order;
  product.format.record.bits = static_cast<int>(bits);
  product.format.record.zero_point = zero_point;
  product.matrix.words = static_cast<const cuda::u32*>(words.data());
}

void Foreign::set_gptq_codes(const TorchTensor& words, int64_t bits, std::string_view name) {
  cuda::ForeignMatrix& matrix = product.matrix;
  check_tensor(words, name, {DType::kI32},
               {ceil_div(matrix.columns, codes_per_word(bits)), matrix.channels});
  set_codes(CodeOrder::kAlongColumns, bits, 0, words);
  matrix.word_stride = words.strides()[0];
  matrix.channel_stride = words.strides()[1];
}

void Foreign::set_awq_codes(TorchTensor& words, int64_t bits, std::string_view name) {
  const cuda::ForeignMatrix& matrix = product.matrix;
  if (matrix.channels % codes_per_word(bits) != 0) {
    fail("{} outputs do not fill words of {}-bit codes", matrix.channels, bits);
  }
  expect(words, name, {DType::kI32}, {matrix.columns, matrix.channels / codes_per_word(bits)});
  set_codes(CodeOrder::kAwq, bits, 0, words);
}

void Foreign::set_prepacked_codes(TorchTensor& words, int64_t bits, int zero_point,
                                  std::string_view name) {
  expect(words, name, {DType::kI32},
         {product.matrix.blocks() * (cuda::kBlockSlots / codes_per_word(bits)),
          int64_t{product.matrix.strips()} * cuda::kStripChannels});
  set_codes(CodeOrder::kRecords, bits, zero_point, words);
}

void Foreign::set_group_size(int64_t group_size) {
  if (group_size == -1 || group_size >= product.matrix.columns) return;
  if (group_size <= 0 || group_size % cuda::kStepSlots != 0) {
    fail("the group size is {}, but must be -1, the number of inputs, or a multiple of {}",
         group_size, cuda::kStepSlots);
  }
  product.matrix.group_size = static_cast<int>(group_size);
  product.format.record.unit =
      std::min(cuda::kBlockSlots, 1 << std::countr_zero(static_cast<uint64_t>(group_size)));
}

void Foreign::set_groups_from(const TorchTensor& scales, std::string_view name) {
  const int64_t count = extent(scales, 0, name);
  if (count == 0 || product.matrix.columns % count != 0) {
    fail("{} is {}, which does not cut {} inputs into equal groups", name, scales.describe(),
         product.matrix.columns);
  }
  set_group_size(product.matrix.columns / count);
}

int64_t Foreign::groups() const {
  return ceil_div(product.matrix.columns, product.matrix.group_size);
}

cuda::ForeignTable Foreign::table(TorchTensor& values, ChannelOrder order, std::string_view name,
                                  bool padded) const {
  const int64_t channels = product.matrix.channels;
  const int64_t rows = padded ? std::max(groups(), extent(values, 0, name)) : groups();
  expect(values, name, {DType::kF16, DType::kBF16}, {rows, channels});
  check_order(order, channels, name);
  return {values.data(), channels, 1, real_of(values.dtype()), order};
}

void Foreign::set_scales(TorchTensor& scales, ChannelOrder order, std::string_view name,
                         bool padded) {
  product.matrix.scales = table(scales, order, name, padded);
  product.format.record.scales = scales.dtype() == DType::kF16 ? ScaleKind::kF16 : ScaleKind::kBF16;
}

void Foreign::set_offsets(TorchTensor& offsets, std::string_view name, bool padded) {
  if (product.matrix.scales.data == nullptr) fail("there are {}, but no scales", name);
  product.matrix.zeros = table(offsets, ChannelOrder::kPlain, name, padded);
  product.format.record.has_offsets = true;
}

void Foreign::set_awq_zero_points(TorchTensor& words, ChannelOrder order, std::string_view name) {
  const int64_t channels = product.matrix.channels;
  check_order(order, channels, name);
  expect(words, name, {DType::kI32},
         {groups(), ceil_div(channels, codes_per_word(product.format.record.bits))});
  product.matrix.zeros = {
      .data = words.data(), .group_stride = channels, .order = order, .evens_first = true};
  product.format.record.has_zero_points = true;
}

cuda::ForeignTable Foreign::vector(TorchTensor& values, int64_t count, ChannelOrder order,
                                   std::string_view name) const {
  if (!values.is_contiguous()) values = values.copy_to(values.device());
  const int64_t size = values.size();
  if (values.shape().size() != 1) values = values.viewed_as({&size, 1}, std::array{int64_t{1}});
  check_tensor(values, name, {DType::kF16, DType::kBF16, DType::kF32}, {count});
  check_order(order, count, name);
  return {values.data(), 0, 1, real_of(values.dtype()), order};
}

TorchTensor Foreign::prepack(const TorchTensor& column_of_slot) const {
  const cuda::ForeignMatrix& matrix = product.matrix;
  TorchTensor order;
  if (is_given(column_of_slot)) {
    check_tensor(column_of_slot, "perm", {DType::kI32, DType::kI64}, {matrix.columns});
    order = column_of_slot.converted_to(DType::kI32);
    check_permutation(order);
  }
  TorchTensor records = TorchTensor::empty(
      std::array{matrix.blocks() * (cuda::kBlockSlots / codes_per_word(product.format.record.bits)),
                 int64_t{matrix.strips()} * cuda::kStripChannels},
      DType::kI32, device_);
  const cuda::ArrangeCodes job{matrix, static_cast<const int*>(order.data()),
                               static_cast<char*>(records.data())};
  library.arrange_codes(product.format, {job, {}, {}, false}, context_of(device_));
  return records;
}

void Foreign::expand(void* out, DType dtype, bool transposed) const {
  const cuda::ForeignMatrix& matrix = product.matrix;
  const cuda::Expand job{matrix, out, transposed ? 1 : matrix.channels,
                         transposed ? matrix.columns : 1, real_of(dtype)};
  library.expand(product.format, {job, {}, {}, false}, context_of(device_));
}

TorchTensor Foreign::multiply(TorchTensor& x, std::string_view name) const {
  width(x, name);
  Shape shape(x.shape().begin(), x.shape().end());
  shape.back() = product.matrix.channels;
  TorchTensor y = TorchTensor::empty(shape, x.dtype(), x.device());
  multiply_into(x, name, y, "the result");
  return y;
}

void Foreign::multiply_into(TorchTensor& x, std::string_view name, const TorchTensor& y,
                            std::string_view y_name) const {
  const int64_t columns = product.matrix.columns;
  const int64_t channels = product.matrix.channels;
  if ((x.dtype() != DType::kF16 && x.dtype() != DType::kBF16) || width(x, name) != columns ||
      !same_device(x.device(), device_)) {
    fail("{} is {}, but must be float16 or bfloat16 [..., {}] on {}", name, x.describe(), columns,
         name_of_device(device_));
  }
  space_rows_evenly(x, columns);
  const Rows rows = rows_of(std::ssize(x.shape()), x.shape().data(), x.strides(), columns);
  if (!is_float(y.dtype()) || width(y, y_name) != channels || y.size() != rows.count * channels ||
      !same_device(y.device(), device_)) {
    fail("{} is {}, but must be {} rows of {} floats on {}", y_name, y.describe(), rows.count,
         channels, name_of_device(device_));
  }
  if (rows.count == 0) return;
  TorchTensor staged;
  if (y.dtype() != x.dtype() || !y.is_contiguous()) {
    staged = TorchTensor::empty(y.shape(), x.dtype(), device_);
  }
  // torch's allocator gives the workspace to nothing but later work on this stream.
  TorchTensor workspace;
  library.multiply(product,
                   {.dtype = x.dtype(),
                    .rows = rows.count,
                    .x = x.data(),
                    .x_stride = *rows.stride,
                    .y = (staged ? staged : y).data()},
                   context_of(device_), [&](int64_t bytes) {
                     workspace = TorchTensor::empty({&bytes, 1}, DType::kU8, device_);
                     return static_cast<std::byte*>(workspace.data());
                   });
  if (staged) y.copy_from(staged);
}

Context context_of(bitkiln_device device) {
  if (device.type == BITKILN_CUDA) return {device.index, current_stream(device.index)};
  if (device.type != BITKILN_CPU) fail("the tensors must be on a CUDA GPU");
  return {.threads = &torch_threads()};
}

int64_t extent(const TorchTensor& matrix, size_t axis, std::string_view name) {
  if (matrix.shape().size() != 2) fail("{} is {}, but must be a matrix", name, matrix.describe());
  return matrix.shape()[axis];
}

int64_t width(const TorchTensor& rows, std::string_view name) {
  if (rows.shape().empty()) fail("{} is {}, but must have rows", name, rows.describe());
  return rows.shape().back();
}

int64_t codes_per_word(int64_t bits) {
  if (bits != 4 && bits != 8) fail("codes have {} bits; expected 4 or 8", bits);
  return 32 / bits;
}

// From bit 8 up: the width, no sign, the bias; and all integers claim IEEE's NaN.
CodeType::CodeType(int64_t id, std::string_view name)
    : bits(static_cast<int>(id >> 8 & 0xFF)), zero_point(static_cast<int>(id >> 17 & 0xFF)) {
  const int64_t rebuilt = bits << 8 | zero_point << 17 | int64_t{1} << 50;
  if (id != rebuilt || (bits != 4 && bits != 8) ||
      (zero_point != 0 && zero_point != 1 << (bits - 1))) {
    fail("{} is {:#x}; expected the id of uint4, uint8, uint4b8 or uint8b128", name, id);
  }
}

}  // namespace bitkiln::torch_ops::gptqmodel
