#include "jit/builder/words.hpp"

#include <algorithm>

namespace bitkiln::jit {

Words split(std::string_view whole, std::string_view separators) {
  Words pieces;
  for (size_t begin = 0; begin < whole.size();) {
    const size_t end = std::min(whole.find_first_of(separators, begin), whole.size());
    if (end > begin) pieces.emplace_back(whole.substr(begin, end - begin));
    begin = end + 1;
  }
  return pieces;
}

std::string join(const Words& words, std::string_view separator) {
  std::string whole;
  for (const std::string& word : words) {
    if (&word != words.data()) whole += separator;
    whole += word;
  }
  return whole;
}

std::string_view trimmed(std::string_view value) {
  constexpr std::string_view kSpace = " \t\r\n\f\v";
  const size_t begin = value.find_first_not_of(kSpace);
  if (begin == std::string_view::npos) return {};
  return value.substr(begin, value.find_last_not_of(kSpace) + 1 - begin);
}

bool starts_with_any(std::string_view word, std::initializer_list<std::string_view> prefixes) {
  return std::any_of(prefixes.begin(), prefixes.end(),
                     [&](std::string_view prefix) { return word.starts_with(prefix); });
}

bool any_starts_with(const Words& words, std::initializer_list<std::string_view> prefixes) {
  return std::any_of(words.begin(), words.end(),
                     [&](const std::string& word) { return starts_with_any(word, prefixes); });
}

}  // namespace bitkiln::jit
