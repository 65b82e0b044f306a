#pragma once

#include "formats/checkpoint.hpp"

struct bitkiln_checkpoint {
  bitkiln::Checkpoint value;
};
