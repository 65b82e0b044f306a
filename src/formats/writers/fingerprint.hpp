#pragma once

#include <cstdint>

#include "weight/weight.hpp"

// Hashes that tell whether something has changed since it was loaded. They are never a defence
// against forgery.
namespace bitkiln {

uint64_t fingerprint(const void* data, int64_t bytes);

// Covers all of the weight but its bias. It does not depend on how the tables are held (their type,
// their blocks, shared zero points), so concatenating layers and cutting them apart preserves it.
// Pickled models hold these, and a change would keep them from finding their checkpoint's tensors.
uint64_t fingerprint(const Weight& weight);

// False also for the identity, which an expert is given so that it shares the others' layout.
bool permutes_inputs(const Weight& weight);

}  // namespace bitkiln
