// An NVRTC 12.9 whose cubin is the source itself, and which takes STAND_IN_MILLISECONDS over it.

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <string>

// Named as the library declares it, since UBSan checks the type of each function called.
namespace bitkiln::jit {
struct NvrtcProgram {
  std::string source;
};
}  // namespace bitkiln::jit

using bitkiln::jit::NvrtcProgram;

extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = 12;
  *minor = 9;
  return 0;
}

const char* nvrtcGetErrorString(int) { return "an error"; }

int nvrtcCreateProgram(NvrtcProgram** program, const char* source, const char*, int,
                       const char* const*, const char* const*) {
  *program = new NvrtcProgram{source};
  return 0;
}

int nvrtcDestroyProgram(NvrtcProgram** program) {
  delete *program;
  return 0;
}

int nvrtcCompileProgram(NvrtcProgram*, int, const char* const*) {
  if (const char* delay = std::getenv("STAND_IN_MILLISECONDS")) ::usleep(std::atoi(delay) * 1000);
  return 0;
}

int nvrtcGetProgramLogSize(NvrtcProgram*, size_t* size) {
  *size = 1;
  return 0;
}

int nvrtcGetProgramLog(NvrtcProgram*, char* log) {
  *log = '\0';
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
