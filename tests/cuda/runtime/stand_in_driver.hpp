#pragma once

#include <vector>

// A CUDA driver with two H100s, which runs nothing and notes what it is asked.
namespace bitkiln::testing {

struct Context {
  int device = 0;
  bool is_primary = false;
};

struct StandInDriver {
  int version = 13000;
  bool is_capturing = false;

  int primary_contexts_retained = 0;
  std::vector<const Context*> loads;  // the context that was current at each
  std::vector<const Context*> launches;
  bool last_launch_had_pdl = false;
};

StandInDriver& stand_in_driver();

// The calling thread's. The last one is current.
std::vector<Context*>& context_stack();

}  // namespace bitkiln::testing
