#pragma once

#include <vector>

#include "support/random_weight.hpp"

namespace bitkiln::testing {

// One of `parts` equal cuts along K of a weight with act-order.
Weight thinned_weight(IntegerWeightSpec whole, int parts, uint64_t seed = 1);

// Such cuts, with each size of scale and zero point, and with several widths in one layer.
std::vector<Weight> thinned_weights();

}  // namespace bitkiln::testing
