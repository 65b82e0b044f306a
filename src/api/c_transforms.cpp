#include <bit>
#include <cmath>

#include "api/boundary.hpp"
#include "cpu/transforms/operators.hpp"
#include "cuda/transforms/operators.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln::api {
namespace {

constexpr int64_t kMaxGroup = 1 << 15;  // pairs are int16
constexpr int64_t kMaxRounds = 256;

// A contiguous tensor of the caller's, on the device of `x`.
struct Operand {
  Operand(const bitkiln_tensor* pointer, std::string_view argument, const bitkiln_tensor* x)
      : tensor(required(pointer, argument)), name(argument), shape(shape_of(tensor, name)) {
    const bitkiln_device device = tensor.device;
    if (device.type != BITKILN_CPU && device.type != BITKILN_CUDA) {
      fail("{} is on {}, but the transforms run on a CPU or a CUDA GPU", name, describe(device));
    }
    if (device.type != x->device.type ||
        (device.type == BITKILN_CUDA && device.index != x->device.index)) {
      fail("{} is on {}, but x is on {}", name, describe(device), describe(x->device));
    }
    if (!is_contiguous(tensor)) fail("{} must be contiguous", name);
    check_aligned(tensor, name);
  }

  int64_t size() const { return Tensor::outline(DType::kU8, shape).size(); }

  Reals reals() const {
    const DType dtype = dtype_of(tensor.dtype);
    if (!is_float(dtype)) {
      fail("{} is {}, but must be float32, float16 or bfloat16", name, name_of(dtype));
    }
    return {tensor.data, dtype};
  }

  const Operand& expect(const Shape& expected) const {
    if (shape != expected) {
      fail("{} has shape {}; expected {}", name, bitkiln::describe(shape),
           bitkiln::describe(expected));
    }
    return *this;
  }

  int64_t row_length() const {
    if (shape.empty() || shape.back() < 1 || shape.back() > kMaxFeatures) {
      fail("{} has shape {}, but its last dimension must be from 1 to {}", name,
           bitkiln::describe(shape), kMaxFeatures);
    }
    return shape.back();
  }

  const bitkiln_tensor& tensor;
  std::string_view name;
  Shape shape;
};

const cpu::Kernels& cpu_kernels() { return cpu::kernels_of(cpu::chosen_isa()); }

CallerThreads threads_of(const bitkiln_call* call) {
  return CallerThreads(call != nullptr ? call->threads : nullptr);
}

bool on_gpu(const bitkiln_tensor* x) { return x->device.type == BITKILN_CUDA; }

Context context_of(const bitkiln_tensor* x, const bitkiln_call* call) {
  return {x->device.index, call != nullptr ? call->stream : nullptr};
}

void run(const HadamardCall& hadamard, const bitkiln_tensor* x, const bitkiln_call* call) {
  if (on_gpu(x)) return cuda::hadamard(hadamard, context_of(x, call));
  cpu::hadamard(cpu_kernels(), hadamard, threads_of(call));
}

// All but the transform itself.
HadamardCall hadamard_of(const bitkiln_tensor* x, const bitkiln_tensor* y, int32_t transposed) {
  const Operand input(x, "x", x);
  HadamardCall call;
  call.length = input.row_length();
  call.rows = input.size() / call.length;
  call.x = input.reals();
  call.y = Operand(y, "y", x).expect(input.shape).reals();
  call.transposed = transposed != 0;
  return call;
}

RotateCall rotation_of(const Operand& x, const bitkiln_tensor* pairs, const bitkiln_tensor* theta,
                       const bitkiln_tensor* channel_scales, int64_t group_size) {
  RotateCall call;
  call.length = x.row_length();
  call.rows = x.size() / call.length;
  call.x = x.reals();
  if (group_size < 2 || group_size > kMaxGroup || group_size % 2 != 0 ||
      call.length % group_size != 0) {
    fail("group_size is {}, but must be even, at most {}, and divide the {} entries of a row of x",
         group_size, kMaxGroup, call.length);
  }
  call.group = group_size;

  const Operand indices(pairs, "pairs", &x.tensor);
  if (pairs->dtype != BITKILN_INT16) {
    fail("pairs is {}, but must be int16", name_of(dtype_of(pairs->dtype)));
  }
  call.rounds = indices.shape.size() == 2 ? indices.shape[0] : 1;
  if (call.rounds > kMaxRounds)
    fail("pairs has {} rounds; the limit is {}", call.rounds, kMaxRounds);
  call.pairs = static_cast<const int16_t*>(indices.expect({call.rounds, call.length}).tensor.data);
  call.angles = Operand(theta, "theta", &x.tensor).expect({call.rounds, call.length / 2}).reals();
  if (channel_scales != nullptr) {
    const Operand scales(channel_scales, "channel_scales", &x.tensor);
    if (scales.shape != Shape{1, call.length}) scales.expect({call.length});
    call.channel_scales = scales.reals();
  }
  return call;
}

Reals gradient_of(const bitkiln_tensor& value, const bitkiln_tensor* gradient,
                  std::string_view name) {
  return Operand(gradient, name, &value).expect(shape_of(value, name)).reals();
}

int64_t backward_workspace_bytes(const RotateCall& rotation, const bitkiln_tensor* x) {
  if (!on_gpu(x)) return 0;
  return cuda::rotate_backward_floats(rotation, x->device.index) * int64_t{sizeof(float)};
}

float* workspace_of(const bitkiln_call* call, int64_t needed) {
  void* workspace = call != nullptr ? call->workspace : nullptr;
  if (const int64_t offered = workspace != nullptr ? call->workspace_bytes : 0; offered < needed) {
    fail("the call needs a workspace of {} bytes, but was given {}", needed, offered);
  }
  if (reinterpret_cast<uintptr_t>(workspace) % alignof(float) != 0) {
    fail("the workspace is not aligned to {} bytes", alignof(float));
  }
  return static_cast<float*>(workspace);
}

}  // namespace
}  // namespace bitkiln::api

using namespace bitkiln;

bitkiln_status bitkiln_hadamard(const bitkiln_tensor* x, float scale, int32_t multiple,
                                int32_t transposed, const bitkiln_tensor* y,
                                const bitkiln_call* call) {
  return api::guard([&] {
    HadamardCall hadamard = api::hadamard_of(x, y, transposed);
    hadamard_matrix(HadamardFamily::kFast, multiple);  // refuses any other multiple
    const int64_t least =
        std::max<int64_t>(ceil_div(hadamard.length, multiple), multiple > 1 ? 4 : 1);
    hadamard.shape = {multiple * static_cast<int64_t>(std::bit_ceil<uint64_t>(least)), multiple};
    hadamard.scale = scale;
    api::run(hadamard, x, call);
  });
}

bitkiln_status bitkiln_hadamard_rotation(const bitkiln_tensor* x, int32_t transposed,
                                         const bitkiln_tensor* y, const bitkiln_call* call) {
  return api::guard([&] {
    HadamardCall hadamard = api::hadamard_of(x, y, transposed);
    hadamard.shape = rotation_hadamard(hadamard.length);
    hadamard.family = HadamardFamily::kRotation;
    hadamard.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(hadamard.length)));
    api::run(hadamard, x, call);
  });
}

bitkiln_status bitkiln_rotate(const bitkiln_tensor* x, const bitkiln_tensor* pairs,
                              const bitkiln_tensor* theta, const bitkiln_tensor* channel_scales,
                              int64_t group_size, const bitkiln_tensor* y,
                              const bitkiln_call* call) {
  return api::guard([&] {
    const api::Operand input(x, "x", x);
    const RotateCall rotation = api::rotation_of(input, pairs, theta, channel_scales, group_size);
    const Reals output = api::Operand(y, "y", x).expect(input.shape).reals();
    if (api::on_gpu(x)) return cuda::rotate(rotation, output, api::context_of(x, call));
    cpu::rotate(api::cpu_kernels(), rotation, output, api::threads_of(call));
  });
}

bitkiln_status bitkiln_rotate_backward_workspace_bytes(const bitkiln_tensor* x,
                                                       const bitkiln_tensor* pairs,
                                                       const bitkiln_tensor* theta,
                                                       const bitkiln_tensor* channel_scales,
                                                       int64_t group_size, int64_t* bytes) {
  return api::guard([&] {
    const RotateCall rotation =
        api::rotation_of(api::Operand(x, "x", x), pairs, theta, channel_scales, group_size);
    required(bytes, "the pointer for the size") = api::backward_workspace_bytes(rotation, x);
  });
}

bitkiln_status bitkiln_rotate_backward(const bitkiln_tensor* x, const bitkiln_tensor* pairs,
                                       const bitkiln_tensor* theta,
                                       const bitkiln_tensor* channel_scales, int64_t group_size,
                                       const bitkiln_tensor* grad_y, const bitkiln_tensor* grad_x,
                                       const bitkiln_tensor* grad_theta,
                                       const bitkiln_tensor* grad_channel_scales,
                                       const bitkiln_call* call) {
  return api::guard([&] {
    const RotateCall rotation =
        api::rotation_of(api::Operand(x, "x", x), pairs, theta, channel_scales, group_size);
    RotateGradients gradients{api::gradient_of(*x, grad_y, "grad_y"),
                              api::gradient_of(*x, grad_x, "grad_x"),
                              api::gradient_of(*theta, grad_theta, "grad_theta"),
                              {}};
    if (channel_scales != nullptr) {
      gradients.channel_scales =
          api::gradient_of(*channel_scales, grad_channel_scales, "grad_channel_scales");
    }
    if (api::on_gpu(x)) {
      float* workspace = api::workspace_of(call, api::backward_workspace_bytes(rotation, x));
      return cuda::rotate_backward(rotation, gradients, workspace, api::context_of(x, call));
    }
    cpu::rotate_backward(api::cpu_kernels(), rotation, gradients, api::threads_of(call));
  });
}
