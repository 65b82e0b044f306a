#pragma once

#include <span>
#include <vector>

#include "model/model.hpp"

namespace bitkiln::model {

// The operations of one step, which refer to the model's and the state's memory. The sizes in all
// three must agree, as they do in what description.hpp reads.
ops::Step make_step(const Model& model, const State& state, const Request& request,
                    const ops::Allocate& allocate);

// A step whose addresses are made up, so that it can be compiled but not run. The widths are those
// of the state's rotary tables.
ops::Step outline_step(const Model& model, std::span<const int64_t> rotary_widths, int64_t batch,
                       int64_t tokens);

// Such steps that between them need the kernels of any step of up to 256 sequences.
std::vector<ops::Step> outline_steps(const Model& model, std::span<const int64_t> rotary_widths);

}  // namespace bitkiln::model
