// An NVRTC 12.9 whose cubin is the source itself, and which takes STAND_IN_MILLISECONDS over it.

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <string>

extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = 12;
  *minor = 9;
  return 0;
}

const char* nvrtcGetErrorString(int) { return "an error"; }

int nvrtcCreateProgram(std::string** program, const char* source, const char*, int,
                       const char* const*, const char* const*) {
  *program = new std::string(source);
  return 0;
}

int nvrtcDestroyProgram(std::string** program) {
  delete *program;
  return 0;
}

int nvrtcCompileProgram(std::string*, int, const char* const*) {
  if (const char* delay = std::getenv("STAND_IN_MILLISECONDS")) ::usleep(std::atoi(delay) * 1000);
  return 0;
}

int nvrtcGetProgramLogSize(std::string*, size_t* size) {
  *size = 1;
  return 0;
}

int nvrtcGetProgramLog(std::string*, char* log) {
  *log = '\0';
  return 0;
}

int nvrtcGetCUBINSize(std::string* program, size_t* size) {
  *size = program->size();
  return 0;
}

int nvrtcGetCUBIN(std::string* program, char* cubin) {
  std::memcpy(cubin, program->data(), program->size());
  return 0;
}
}
