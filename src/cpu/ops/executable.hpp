#pragma once

#include <memory>

#include "backend/step_ops.hpp"
#include "cpu/runtime/isa.hpp"

namespace bitkiln::cpu {

// The step's packed matrices must be this backend's, and `isa` supported. No result depends on the
// number of threads. Scratch memory does, so the executable allocates its own.
std::unique_ptr<ops::Executable> make_executable(ops::Step step, Isa isa = chosen_isa());

}  // namespace bitkiln::cpu
