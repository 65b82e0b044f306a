#pragma once

#include "builder/request.hpp"
#include "jit/store.hpp"

namespace bitkiln::jit {

// The right to make what `key` names. Throws Interrupted if another process keeps it for longer
// than GPTQMODEL_TORCH_OPS_LOCK_TIMEOUT, or by default than one command may run.
FileLock wait_for_turn(const Store& store, const Key& key, Progress& progress);

}  // namespace bitkiln::jit
