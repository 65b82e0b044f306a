import pytest
import torch

from bitkiln import jit

pytest_plugins = ["jit_support"]

KERNEL = """
#include <cuda_runtime.h>
#include <cstdint>

__global__ void scale_kernel(const float* x, float* y, int64_t count, float factor) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < count) y[i] = x[i] * factor;
}

const char* launch_scale(const float* x, float* y, int64_t count, float factor, void* stream) {
  scale_kernel<<<(count + 255) / 256, 256, 0, static_cast<cudaStream_t>(stream)>>>(x, y, count,
                                                                                   factor);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
"""

BINDING = """
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

const char* launch_scale(const float* x, float* y, int64_t count, float factor, void* stream);

Tensor scale(Tensor x, double factor) {
  Tensor y = torch::stable::empty_like(x);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
  const char* failure = launch_scale(x.const_data_ptr<float>(), y.mutable_data_ptr<float>(),
                                     x.numel(), factor, stream);
  STD_TORCH_CHECK(failure == nullptr, failure);
  return y;
}

STABLE_TORCH_LIBRARY(NAMESPACE, m) { m.def("scale(Tensor x, float factor) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(NAMESPACE, CUDA, m) { m.impl("scale", TORCH_BOX(&scale)); }
"""


def scale_extension(project, name, **keywords):
    if jit.nvcc_version() == (0, 0) or not torch.version.cuda:
        pytest.skip("needs nvcc and a CUDA build of torch")
    binding = project.write("binding.cpp", BINDING.replace("NAMESPACE", name))
    return jit.Extension(
        name=name,
        namespace=name,
        required_ops=["scale"],
        sources=[binding, project.write("kernel.cu", KERNEL)],
        extra_cflags=["-DUSE_CUDA"],
        extra_cuda_cflags=jit.default_cuda_cflags,
        torch_stable_abi_target=(2, 10),
        **keywords,
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="the test that runs it also builds it")
def test_a_cuda_extension_builds_without_a_gpu(project):
    project.setenv("TORCH_CUDA_ARCH_LIST", "9.0a")
    extension = scale_extension(project, "scale_built")
    assert extension.load(), extension.last_error_message()
    assert "code=sm_90a" in (extension.build_root() / "compile_commands.json").read_text()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_a_cuda_extension_builds_and_runs(project):
    scale = scale_extension(project, "scale_run", requires_cuda=True).op("scale")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(1000, device="cuda")
        assert torch.equal(scale(x, 3.0), x * 3)
