#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "backend/backend.hpp"
#include "backend/lookup.hpp"
#include "cuda/kernels/linear/expand_config.hpp"
#include "cuda/linear/packing.hpp"
#include "cuda/runtime/kernel.hpp"
#include "cuda/runtime/kernel_source.hpp"

// Making a packed weight dense without leaving its GPU, as a backward pass needs it, or only some
// of its rows, as an embedding does.
namespace bitkiln::cuda {

// [outputs, inputs]. Of a weight with transforms, only the matrix between them is expanded, with
// its padding.
std::array<int64_t, 2> expanded_shape(const Blueprint& blueprint);

// Whether the result has the reference's bits. Otherwise it is the matrix as a multiplication sees
// it, within float16's precision.
bool expands_exactly(const Blueprint& blueprint, const PackedMatrix& matrix);

struct ExpandCall {
  const std::byte* packed = nullptr;
  int64_t weights = 1;
  int64_t weight_stride = 0;  // in bytes
  DType dtype = DType::kF16;  // or kBF16 or kF32
  void* dense = nullptr;      // [weights, *expanded_shape()], aligned to 16 bytes
};

KernelSource expansion_source(const RecordFormat& record, Real dense_type);

// One launch for each segment.
std::vector<ExpandArguments> expansion_arguments(const Blueprint& blueprint,
                                                 const PackedMatrix& matrix,
                                                 const ExpandCall& call);

void expand(const Blueprint& blueprint, const PackedMatrix& matrix, const ExpandCall& call,
            const Context& context);

KernelSource lookup_source(const RecordFormat& record, Real dense_type);

LookupArguments lookup_arguments(const Blueprint& blueprint, const PackedMatrix& matrix,
                                 const LookupCall& call);

// A context of the device must be current, unless the stream is a sink.
void launch_lookup(const PackedMatrix& matrix, const LookupCall& call,
                   const LookupArguments& arguments, int device, Stream stream);

void look_up(const Backend& backend, const LookupCall& call, const Context& context);

}  // namespace bitkiln::cuda
