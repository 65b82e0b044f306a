#pragma once

#include "backend/backend.hpp"

// A call with a Routing, as calls without: each expert multiplies all of its rows together.
namespace bitkiln::cpu {

// Enough for any ids, which it does not read.
int64_t routed_workspace_bytes(const Backend& backend, const Blueprint& blueprint,
                               const Call& call);

// An id that is neither an expert's nor -1 is an error, and nothing is written.
void multiply_routed(const Backend& backend, const Blueprint& blueprint, const Call& call);

}  // namespace bitkiln::cpu
