#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bitkiln::testing {

// After a safetensors file, each 4 bytes that follow this change the type or shape of a tensor,
// which mutating the file's header would seldom do and leave it readable.
constexpr std::string_view kEditsMark = "EDITS";

// Valid inputs of every kind, made from the golden vectors.
std::vector<std::string> seed_inputs();

// Gives the bytes to the parser that they look meant for: a stored weight's, a config's, or else
// that of safetensors and then a reader.
//
// Returns whether they were accepted. A FormatError is the one right way to refuse them; any other
// exception gets out, as does one for a weight that cannot be used.
bool try_input(std::string_view bytes);

}  // namespace bitkiln::testing
