#pragma once

#include <cstdint>
#include <string_view>

// The forms that environment variables take.
namespace bitkiln {

// On for 1, true, yes, on and y, and off for 0, false, no, off and n, in any case and with spaces
// around.
bool flag_variable(const char* name, bool otherwise = false);

// `otherwise` if the variable is empty. Throws unless it is a number of at least 0.
double number_variable(const char* name, double otherwise);

// "500M", "1.5 GiB" or "4096" in bytes; units are powers of 1024. Errors name `origin`.
int64_t parse_size(std::string_view size, std::string_view origin);

}  // namespace bitkiln
