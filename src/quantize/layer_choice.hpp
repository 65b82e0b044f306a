#pragma once

#include <string>
#include <vector>

#include "formats/checkpoint.hpp"

namespace bitkiln {

// Which of a dense checkpoint's modules are rounded: by the command, and as a model loads.
struct LayerChoice {
  std::vector<std::string> rounded;    // sorted
  std::vector<std::string> odd_sized;  // would be, but their sizes fill no whole words of codes
};

// The linear layers in the blocks of the language model, except routers and those whose weight the
// model itself needs. A model that has none of those has its other linear layers rounded.
LayerChoice choose_layers(const Checkpoint& dense, int bits);

}  // namespace bitkiln
