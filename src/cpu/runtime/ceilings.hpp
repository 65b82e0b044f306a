#pragma once

#include <cstdint>

#include "cpu/runtime/dispatch.hpp"

// What the machine can do at best, on `threads` of the library's own, for the benchmark.
namespace bitkiln::cpu {

// Bytes per second from a buffer of this size, by the fastest of several ways to read it.
double read_bandwidth(const Kernels& kernels, int64_t bytes, int threads);

// Multiplications and additions per second, with all operands in registers.
double peak_operations(const Engine& engine, int threads);

}  // namespace bitkiln::cpu
