#include "cpu/cpu_layer.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.hpp"
#include "support/random_weight.hpp"
#include "weight/reference.hpp"

namespace bitkiln::testing {
namespace {

// A kernel that reads a table on the stack before filling it then meets NaN, and not chance zeros.
[[gnu::noinline]] void poison_stack() {
  std::array<std::byte, 256 << 10> below;
  below.fill(std::byte{0xFF});
  asm volatile("" : : "r"(below.data()) : "memory");
}

}  // namespace

FencedBuffer::FencedBuffer(int64_t bytes) {
  const int64_t page = getpagesize();
  const int64_t open = round_up(bytes, page);
  void* start =
      mmap(nullptr, open + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail("cannot map {} bytes", bytes);
  mapping_.reset(start, [=](void* mapping) { munmap(mapping, open + page); });
  std::memset(start, 0xFF, open);
  data_ = static_cast<std::byte*>(start) + open - bytes;
  mprotect(data_ + bytes, page, PROT_NONE);
}

CpuLayer::CpuLayer(const Weight& weight, cpu::Isa isa, const LayerOptions& options)
    : bias_(weight.bias),
      lowered_(lower(weight, cpu::kSlotMultiple, own_threads(),
                     options.activations == Activations::kExact ? cpu::kRaggedGrain : 0)),
      backend_(cpu::make_backend(lowered_.blueprint, options, isa)),
      packed_(packed_bytes()) {
  const int64_t offset = lowered_.blueprint.matrix_offset;
  std::copy_n(lowered_.side_tables.data(), offset, packed_.data());
  backend_->pack(lowered_.matrix, packed_.data() + offset, own_threads());
}

int64_t CpuLayer::packed_bytes() const {
  return lowered_.blueprint.matrix_offset + backend_->matrix_bytes();
}

Tensor CpuLayer::packed() const {
  return Tensor::view(DType::kU8, {packed_bytes()}, packed_.data()).clone();
}

Matrix CpuLayer::unpack() const {
  return backend_->unpack(packed_.data() + lowered_.blueprint.matrix_offset, own_threads());
}

Tensor CpuLayer::operator()(const Tensor& x, const Threads& threads) const {
  const Tensor outline = Tensor::outline(x.dtype(), {x.dim(0), lowered_.blueprint.out_features()});
  const FencedBuffer input(x.bytes());
  const FencedBuffer output(outline.bytes());
  const FencedBuffer bias(bias_.bytes());
  std::copy_n(x.data(), x.bytes(), input.data());
  std::copy_n(bias_.data(), bias_.bytes(), bias.data());

  Call call;
  call.packed = packed_.data();
  call.dtype = x.dtype();
  call.rows = x.dim(0);
  call.x = input.data();
  call.x_stride = x.dim(1);
  call.y = output.data();
  call.bias = bias_ ? bias.data() : nullptr;
  call.bias_dtype = bias_.dtype();
  call.context.threads = &threads;
  const FencedBuffer workspace(backend_->workspace_bytes(call));
  call.workspace = workspace.data();
  poison_stack();
  backend_->multiply(call);
  return Tensor::view(x.dtype(), outline.shape(), output.data()).clone();
}

void OnEachIsa::SetUp() {
  if (std::ranges::count(cpu::supported_isas(), GetParam()) == 0) {
    GTEST_SKIP() << "this CPU lacks " << cpu::name_of(GetParam());
  }
}

void OnEachIsa::expect_matches(const Weight& weight, std::initializer_list<int64_t> row_counts) {
  const CpuLayer layer = pack(weight);
  EXPECT_TRUE(layer.unpack() == layer.lowered().matrix);
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    const Tensor x = random_normal(dtype, {std::max(row_counts), weight.in_features});
    const Tensor expected = reference_multiply(weight, x, own_threads());
    for (const int64_t rows : row_counts) {
      EXPECT_LE(relative_error(layer(rows_of(x, 0, rows)), rows_of(expected, 0, rows)),
                tolerance(dtype))
          << rows << " x " << weight.in_features << " x " << weight.out_features << " of "
          << name_of(dtype) << ", " << layer.backend().explain(rows, dtype, 0);
    }
  }
}

Tensor rows_of(const Tensor& matrix, int64_t first, int64_t count) {
  const std::byte* start = matrix.data() + first * (matrix.bytes() / matrix.dim(0));
  return Tensor::view(matrix.dtype(), {count, matrix.dim(1)}, start).clone();
}

Tensor filled(DType dtype, Shape shape, float value) {
  Tensor tensor = Tensor::zeros(dtype, std::move(shape));
  for (int64_t i = 0, size = tensor.size(); i < size; ++i) {
    store_float(dtype, tensor.mutable_data(), i, value);
  }
  return tensor;
}

}  // namespace bitkiln::testing
