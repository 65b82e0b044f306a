#pragma once

#include "quantize/grid_search.hpp"
#include "weight/weight.hpp"

namespace bitkiln {

// Gives each weight the nearest code on the grid that choose_grids() finds. `bias` may be absent.
Weight round_to_nearest(const Tensor& dense, const Tensor& bias, const RoundingScheme& scheme,
                        const Threads& threads);

// For codes that were chosen in another way: uint8 [out_features, in_features]. Float32 scales
// become float16 if that changes none.
Weight weight_of_codes(const Tensor& codes, Grids grids, const RoundingScheme& scheme,
                       const Threads& threads);

}  // namespace bitkiln
