#pragma once

#include "backend/backend.hpp"
#include "backend/lookup.hpp"

// The backend must be a CPU's, of a weight that can_look_up().
namespace bitkiln::cpu {

// `values` has room for in_features.
void read_channel(const Backend& backend, const std::byte* packed, int64_t channel, float* values);

void look_up(const Backend& backend, const LookupCall& call, const Threads& threads);

}  // namespace bitkiln::cpu
