#pragma once

#include <initializer_list>
#include <string_view>

#include "builder/request.hpp"

namespace bitkiln::jit {

// The non-empty pieces between any of the `separators`.
Words split(std::string_view whole, std::string_view separators);

// Splits at white space outside quotes. A backslash makes the next character text.
Words split_quoted(std::string_view line);

// The words, each followed by those of any response file that it names, at any depth. No tool
// lists these files among what it read.
Words with_response_files(const Words& words);

std::string join(const Words& words, std::string_view separator = " ");

std::string_view trimmed(std::string_view value);

bool starts_with_any(std::string_view word, std::initializer_list<std::string_view> prefixes);
bool any_starts_with(const Words& words, std::initializer_list<std::string_view> prefixes);

inline void append(Words& words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
}

}  // namespace bitkiln::jit
