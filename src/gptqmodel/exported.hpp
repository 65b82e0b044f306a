#pragma once

#include "bitkiln/bitkiln.h"
#include "gptqmodel/foreign.hpp"

// What the operators that stand in for other libraries' call in this library. These throw.
namespace bitkiln::api {

struct ForeignFunctions {
  template <class Job>
  using Run = void (*)(const cuda::ForeignFormat&, const cuda::JobArguments<Job>&, const Context&);

  decltype(&cuda::multiply_foreign) multiply;
  Run<cuda::ArrangeCodes> arrange_codes;
  Run<cuda::Expand> expand;
  Run<cuda::TrellisSearch> search_trellis;
};

extern "C" BITKILN_API const ForeignFunctions bitkiln_private_foreign;

}  // namespace bitkiln::api
