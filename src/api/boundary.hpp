#pragma once

#include <string>
#include <string_view>

#include "layer/views.hpp"
#include "weight/weight.hpp"

// What every function of the C API uses to report its result.

// Begins the definition of a function that only the Python package calls. Such a function is named
// bitkiln_private_*, has no declaration in include/, and may change with any release.
#define BITKILN_PRIVATE extern "C" BITKILN_API

struct bitkiln_weight {
  bitkiln::Weight value;
};

namespace bitkiln::api {

// Records the exception in flight for bitkiln_last_error(), and returns its status.
bitkiln_status report_current_exception() noexcept;

template <class Body>
bitkiln_status guard(const Body& body) noexcept {
  try {
    body();
    return BITKILN_OK;
  } catch (...) {
    return report_current_exception();
  }
}

inline std::string required_text(const char* value, std::string_view name) {
  return &required(value, name);
}

// Points *result at a copy of `value` that lives until the calling thread next returns text.
void return_text(std::string value, const char** result);

void return_weight(Weight value, bitkiln_weight** result);

}  // namespace bitkiln::api
