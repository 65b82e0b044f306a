#include "stand_in_driver.hpp"

#include <array>
#include <cstddef>
#include <cstdio>
#include <span>

namespace bitkiln::testing {

StandInDriver& stand_in_driver() {
  static StandInDriver driver;
  return driver;
}

std::vector<Context*>& context_stack() {
  thread_local std::vector<Context*> stack;
  return stack;
}

}  // namespace bitkiln::testing

using bitkiln::testing::Context;
using bitkiln::testing::context_stack;
using bitkiln::testing::stand_in_driver;

namespace {

constexpr int kInvalidContext = 201;

// CUlaunchAttribute and CUlaunchConfig
struct LaunchAttribute {
  int id;
  alignas(8) std::array<char, 64> value;
};

struct LaunchConfig {
  std::array<unsigned, 7> sizes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

template <class Value>
int answer(Value* result, Value value) {
  *result = value;
  return 0;
}

int note_context(std::vector<const Context*>& notes) {
  if (context_stack().empty()) return kInvalidContext;
  notes.push_back(context_stack().back());
  return 0;
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return 0; }
int cuGetErrorString(int, const char** text) { return answer(text, +"an error"); }
int cuDriverGetVersion(int* version) { return answer(version, stand_in_driver().version); }
int cuDeviceGetCount(int* count) { return answer(count, 2); }

int cuDeviceGetName(char* name, int size, int) {
  std::snprintf(name, size, "H100");
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int kMajor = 75;
  return answer(value, attribute == kMajor ? 9 : 0);
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  static std::array<Context, 2> primary = {{{0, true}, {1, true}}};
  ++stand_in_driver().primary_contexts_retained;
  return answer<void*>(context, &primary.at(device));
}

int cuCtxGetCurrent(void** context) {
  return answer<void*>(context, context_stack().empty() ? nullptr : context_stack().back());
}

int cuCtxGetDevice(int* device) {
  return context_stack().empty() ? kInvalidContext : answer(device, context_stack().back()->device);
}

int cuCtxPushCurrent_v2(void* context) {
  context_stack().push_back(static_cast<Context*>(context));
  return 0;
}

int cuCtxPopCurrent_v2(void** context) {
  *context = context_stack().back();
  context_stack().pop_back();
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int*) { return 0; }

int cuStreamIsCapturing(void*, int* status) {
  return answer(status, stand_in_driver().is_capturing ? 1 : 0);
}

int cuLibraryLoadData(void** library, const void*, void*, void*, unsigned, void*, void*, unsigned) {
  return answer<void*>(library, &stand_in_driver());
}

int cuLibraryGetKernel(void** kernel, void* library, const char*) {
  return answer(kernel, library);
}

int cuKernelGetFunction(void**, void*) { return note_context(stand_in_driver().loads); }
int cuKernelGetAttribute(int* value, int, void*, int) { return answer(value, 0); }
int cuKernelSetAttribute(int, int, void*, int) { return 0; }

int cuLaunchKernelEx(const void* untyped_config, void*, const void**, void**) {
  constexpr int kProgrammaticSerialization = 6;
  const auto& config = *static_cast<const LaunchConfig*>(untyped_config);
  bool& has_pdl = stand_in_driver().last_launch_had_pdl = false;
  for (const LaunchAttribute& attribute : std::span(config.attributes, config.attribute_count))
    has_pdl = has_pdl || attribute.id == kProgrammaticSerialization;
  return note_context(stand_in_driver().launches);
}
}
