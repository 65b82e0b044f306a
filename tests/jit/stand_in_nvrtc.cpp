// An NVRTC whose cubin is the source itself, and which takes STAND_IN_MILLISECONDS over it. Its
// version is 12.STAND_IN_MINOR, with that release's architectures, and its log names the target.

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

// Named as the library declares it, since UBSan checks the type of each function called.
namespace bitkiln::jit {
struct NvrtcProgram {
  std::string source;
  std::string log;
};
}  // namespace bitkiln::jit

using bitkiln::jit::NvrtcProgram;

namespace {

std::vector<int> capabilities() {
  std::vector<int> listed = {80, 86, 87, 89, 90};
  if (STAND_IN_MINOR >= 8) listed.insert(listed.end(), {100, 101, 120});
  if (STAND_IN_MINOR >= 9) listed.insert(listed.end(), {103, 121});
  std::ranges::sort(listed);
  return listed;
}

}  // namespace

extern "C" {

int nvrtcGetNumSupportedArchs(int* count) {
  *count = static_cast<int>(capabilities().size());
  return 0;
}

int nvrtcGetSupportedArchs(int* listed) {
  std::ranges::copy(capabilities(), listed);
  return 0;
}

int nvrtcVersion(int* major, int* minor) {
  *major = 12;
  *minor = STAND_IN_MINOR;
  return 0;
}

const char* nvrtcGetErrorString(int) { return "an error"; }

int nvrtcCreateProgram(NvrtcProgram** program, const char* source, const char*, int,
                       const char* const*, const char* const*) {
  *program = new NvrtcProgram{source, ""};
  return 0;
}

int nvrtcDestroyProgram(NvrtcProgram** program) {
  delete *program;
  return 0;
}

int nvrtcCompileProgram(NvrtcProgram* program, int count, const char* const* options) {
  constexpr std::string_view kTarget = "--gpu-architecture=";
  for (int i = 0; i < count; ++i) {
    if (std::string_view(options[i]).starts_with(kTarget))
      program->log =
          "12." + std::to_string(STAND_IN_MINOR) + " for " + (options[i] + kTarget.size());
  }
  if (const char* delay = std::getenv("STAND_IN_MILLISECONDS")) ::usleep(std::atoi(delay) * 1000);
  return 0;
}

int nvrtcGetProgramLogSize(NvrtcProgram* program, size_t* size) {
  *size = program->log.size() + 1;
  return 0;
}

int nvrtcGetProgramLog(NvrtcProgram* program, char* log) {
  std::memcpy(log, program->log.c_str(), program->log.size() + 1);
  return 0;
}

int nvrtcGetCUBINSize(NvrtcProgram* program, size_t* size) {
  *size = program->source.size();
  return 0;
}

int nvrtcGetCUBIN(NvrtcProgram* program, char* cubin) {
  std::memcpy(cubin, program->source.data(), program->source.size());
  return 0;
}
}
