#pragma once

#include "model/model.hpp"

namespace bitkiln::model {

// The operations of one step, which refer to the model's and the state's memory. The sizes in all
// three must agree, as they do in what description.hpp reads.
ops::Step make_step(const Model& model, const State& state, const Request& request,
                    const ops::Allocate& allocate);

}  // namespace bitkiln::model
