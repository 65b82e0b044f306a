#include "api/boundary.hpp"

#include <new>
#include <utility>

namespace bitkiln::api {
namespace {

thread_local std::string last_error;

bitkiln_status report(bitkiln_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error.clear();
  }
  return status;
}

}  // namespace

bitkiln_status report_current_exception() noexcept {
  try {
    throw;
  } catch (const FormatError& error) {
    return report(BITKILN_FORMAT_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return report(BITKILN_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(BITKILN_ERROR, error.what());
  } catch (...) {
    return report(BITKILN_ERROR, "a callback threw something that is no std::exception");
  }
}

void return_text(std::string value, const char** result) {
  thread_local std::string kept;
  kept = std::move(value);
  required(result, "the pointer for the text") = kept.c_str();
}

void return_weight(Weight value, bitkiln_weight** result) {
  bitkiln_weight*& slot = required(result, "the pointer for the weight");
  slot = new bitkiln_weight{std::move(value)};
}

}  // namespace bitkiln::api

const char* bitkiln_last_error(void) { return bitkiln::api::last_error.c_str(); }

const char* bitkiln_version(void) { return BITKILN_VERSION; }
