#include <algorithm>

#include "base/error.hpp"
#include "cpu/linear/backend.hpp"
#include "cuda/linear/backend.hpp"
#include "fuzz/targets.hpp"
#include "weight/archive.hpp"
#include "weight/reference.hpp"
#include "weight/weight_ops.hpp"

namespace bitkiln::testing {
namespace {

Tensor packed_and_checked(const Lowered& lowered, const Backend& backend) {
  const int64_t offset = lowered.blueprint.matrix_offset;
  Tensor packed = Tensor::zeros(DType::kU8, {offset + backend.matrix_bytes()});
  std::copy_n(lowered.side_tables.data(), offset, packed.mutable_data());
  backend.pack(lowered.matrix, packed.mutable_data() + offset, one_thread());
  const Matrix unpacked = backend.unpack(packed.data() + offset, one_thread());
  if (unpacked != lowered.matrix) fail("the unpacked matrix differs");
  validate(raise(lowered.blueprint, packed.data(), unpacked, one_thread()));
  return packed;
}

void multiply_on_cpu(const Weight& weight) {
  const Lowered lowered = lower(weight, cpu::kSlotMultiple, one_thread(), cpu::kRaggedGrain);
  const auto backend = cpu::make_backend(lowered.blueprint, {});
  const Tensor packed = packed_and_checked(lowered, *backend);
  for (const int64_t rows : {1, 5}) {
    const Tensor x = Tensor::zeros(DType::kBF16, {rows, weight.in_features});
    Tensor y = Tensor::zeros(x.dtype(), {rows, weight.out_features});
    Call call{.packed = packed.data(), .dtype = x.dtype(), .rows = rows, .x = x.data()};
    call.x_stride = weight.in_features;
    call.y = y.mutable_data();
    Tensor workspace = Tensor::zeros(DType::kU8, {backend->workspace_bytes(call)});
    call.workspace = workspace.mutable_data();
    backend->multiply(call);
  }
}

void pack_for_gpu(const Weight& weight) {
  const Lowered lowered = lower(weight, cuda::kSlotMultiple, one_thread(), cuda::kRaggedGrain);
  try {
    packed_and_checked(lowered, *cuda::make_backend(lowered.blueprint, LayerOptions{}));
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("a GPU") == std::string_view::npos) throw;
  }
}

}  // namespace

bool reads_a_usable_weight(const std::function<Weight()>& read) {
  Weight weight;
  try {
    weight = read();
  } catch (const FormatError&) {
    return false;
  }
  if (weight.codes.channels * std::max(weight.codes.columns(), weight.groups) > kMostFuzzedElements)
    return true;
  Tensor dense = Tensor::zeros(DType::kF16, {weight.out_features, weight.in_features});
  dequantize(weight, dense.dtype(), dense.mutable_data(), one_thread());
  validate(shard(weight, 0, 0, weight.out_features, one_thread()));
  const Tensor stored = archive(weight);
  if (unarchive({stored.data(), static_cast<size_t>(stored.size())}) != weight)
    fail("the archive differs");
  multiply_on_cpu(weight);
  pack_for_gpu(weight);
  return true;
}

}  // namespace bitkiln::testing
