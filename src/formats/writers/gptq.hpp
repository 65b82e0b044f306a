#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json.hpp"
#include "formats/read.hpp"
#include "formats/writers/scheme.hpp"

// Writing GPTQ, with 32-bit words. readers/gptq.cpp describes the layout.
namespace bitkiln {

// Whether both sizes fill whole words, as other libraries need.
bool fills_gptq_words(int64_t in_features, int64_t out_features, int bits);

// By the name of a module.
using LayerSchemes = std::map<std::string, RoundingScheme, std::less<>>;

// "gptq", "gptq_v2" or "gptq_p": the first that every library reads alike for all these schemes.
std::string_view gptq_format_for(const RoundingScheme& usual, const LayerSchemes& layers = {});

// The quantization_config of such a checkpoint. It has a rule for each of `layers` whose scheme is
// not the usual one, and rules that leave `dense_modules` alone.
Json gptq_config(const RoundingScheme& usual, const LayerSchemes& layers = {},
                 const std::vector<std::string>& dense_modules = {});

// The outlines of qweight, qzeros, scales and g_idx.
TensorMap gptq_outlines(int64_t in_features, int64_t out_features, int bits, int64_t groups,
                        DType scale_type);

// Those four, and the bias if there is one. Throws if GPTQ cannot hold the weight.
TensorMap gptq_tensors(const Weight& weight, std::string_view format, const Threads& threads);

struct PackGptqInputs {
  Tensor weight;  // float32, float16 or bfloat16 [N, K]
  Tensor scales;  // one of those types [G, N]
  Tensor zeros;   // whole numbers of any type [G, N]
  Tensor g_idx;   // integers [K]; a negative one counts from the end
  int bits = 4;
  bool planar = false;
};

// Checks the types and shapes, and returns the outlines as gptq_outlines() does.
TensorMap pack_gptq_outlines(const PackGptqInputs& inputs);

// Fills qweight with clamp(rint((weight + zero · scale) / scale)), each step in fp32 and a scale of
// 0 dividing as 1e-6, and qzeros with the zero points as they are.
void pack_gptq(const PackGptqInputs& inputs, uint32_t* qweight, uint32_t* qzeros,
               const Threads& threads);

}  // namespace bitkiln
