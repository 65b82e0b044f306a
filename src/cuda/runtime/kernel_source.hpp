#pragma once

#include <span>
#include <string>
#include <vector>

#include "cuda/kernels/linear/row_config.hpp"
#include "jit/nvrtc.hpp"

// The few lines that specialise a kernel. Only numbers reach them.
namespace bitkiln::cuda {

struct KernelSource {
  std::string entry;
  std::string label;  // for people
  std::string text;
  std::span<const jit::SourceFile> own_headers = {};  // what it includes beyond kernel_headers()
};

// What a multiplication kernel needs to know of a layer, apart from its size.
struct KernelFormat {
  std::vector<RecordFormat> segments;
  Real operand = Real::kF16;
  Real output = Real::kF16;
  bool pairs_gates = false;  // see output_of_paired()

  int largest_record() const;
};

KernelSource multiply_source(const KernelFormat& format, KernelShape shape,
                             const Epilogue& epilogue = {});
KernelSource gather_source();
KernelSource route_source();
KernelSource rounding_source(const KernelFormat& format);
KernelSource norm_source(Real type, int width);
KernelSource sum_routes_source(Real type);
KernelSource read_source();

// The text of src/`kernel`.cuh between these definitions.
std::string specialised(const std::string& definitions, std::string_view kernel,
                        const std::string& afterwards = "");

std::string initializer_of(const RecordFormat& record);

// For people: "wgmma, 128 rows x 256 channels".
std::string describe(const KernelShape& shape);

// The device code, embedded by the build.
std::span<const jit::SourceFile> kernel_headers();

}  // namespace bitkiln::cuda
