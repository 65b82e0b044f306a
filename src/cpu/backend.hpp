#pragma once

#include <memory>

#include "core/backend.hpp"

namespace bitkiln::cpu {

// What to pass to lower().
constexpr int kSlotMultiple = 32;

std::unique_ptr<Backend> make_backend(const Blueprint& blueprint, const LayerOptions& options);

}  // namespace bitkiln::cpu
