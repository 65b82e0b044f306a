#pragma once

#include "formats/readers/module.hpp"

// The Hadamard transforms that compressed-tensors applies to a layer's input or output.
namespace bitkiln {

// The size of the transform's matrix in this layer. Refuses what no Weight can express.
int64_t transform_size(const OnlineTransform& transform, const ModuleSummary& summary);

// Whether this tensor of the module is the matrix of one of its transforms.
bool is_transform_matrix(const Module& module, std::string_view name);

void add_online_transforms(const Module& module, const ModuleSummary& summary, Weight& weight);

}  // namespace bitkiln
