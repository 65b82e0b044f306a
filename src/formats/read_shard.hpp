#pragma once

#include "formats/readers/module.hpp"

namespace bitkiln {

// The shard that the module's options ask for. `whole` is valid, and its codes are an outline.
Weight read_shard(const Reader& reader, const Module& module, Weight whole, const Threads& threads);

}  // namespace bitkiln
