#pragma once

#include <memory>

#include "backend/backend.hpp"
#include "cpu/runtime/isa.hpp"

namespace bitkiln::cpu {

// What to pass to lower().
constexpr int kSlotMultiple = 32;
constexpr int kRaggedGrain = 1;

// `isa` must be supported. The packed bytes are the same for every one, and for all options.
std::unique_ptr<Backend> make_backend(const Blueprint& blueprint, const LayerOptions& options,
                                      Isa isa = chosen_isa());

struct Layer;

// For callers that run the steps of steps.hpp themselves. The backend must be one of these.
const Layer& layer_of(const Backend& backend);

}  // namespace bitkiln::cpu
