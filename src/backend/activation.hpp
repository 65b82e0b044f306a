#pragma once

// GPU kernels include this file too, so it includes nothing.
namespace bitkiln {

// How an MLP joins a gate g and its up projection u.
enum class Activation : unsigned char {
  kSilu,           // silu(g) · u
  kGelu,           // gelu(g) · u
  kGeluTanh,       // the same with GELU's approximation by tanh
  kRelu,           // max(g, 0) · u
  kClampedSwiglu,  // gpt-oss: g · sigmoid(alpha · g) · (u + 1), with g <= limit and |u| <= limit
};

}  // namespace bitkiln
