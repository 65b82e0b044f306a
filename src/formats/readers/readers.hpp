#pragma once

#include <string>
#include <string_view>

#include "formats/readers/module.hpp"

// The table of readers. A new format has one file beside this one, and one row in readers.cpp.
// The files compile as one, so each keeps its functions in a namespace of its own.
namespace bitkiln {

// Refuses a module that no reader takes.
const Reader& reader_for(const Module& module);

// Whether a tensor of this name and type shows that its module is quantized.
bool marks_quantized_module(std::string_view name, const Tensor& outline);

// Whether a module of any format may have a tensor of this name.
bool is_for_every_format(std::string_view name);

// Whether some format has a tensor of this name in its modules.
bool is_read_by_any_reader(std::string_view name);

// Of Settings::method.
bool has_a_reader(std::string_view method);
std::string list_methods();

}  // namespace bitkiln
