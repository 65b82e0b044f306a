#pragma once

#include <torch/csrc/stable/library.h>

#include <array>
#include <initializer_list>

#include "torch/runtime.hpp"

// GPTQModel builds an extension only if its operators are missing, so defining them replaces it.
// Defining one twice aborts, so this library defines none as it loads. Instead the Python package
// calls bitkiln::_stand_in_for, at most once for each extension.
namespace bitkiln::torch_ops::gptqmodel {

using torch::stable::detail::from;
using torch::stable::detail::to;

struct Operator {
  const char* schema;
  void (*kernel)(StableIValue* stack, uint64_t arguments, uint64_t results);
};

// For every device, since each kernel says which ones it runs on. They last as long as the process.
void define(const char* space, std::initializer_list<Operator> operators);

// A static one names an extension, and the function that defines its operators.
struct StandIn {
  StandIn(const char* extension, void (*define_operators)());
};

void check_on_cpu(const TorchTensor& tensor, std::string_view name);

}  // namespace bitkiln::torch_ops::gptqmodel
