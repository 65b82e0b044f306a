#include "formats/config/pattern.hpp"

#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <new>
#include <utility>

#include "base/error.hpp"
#include "formats/json.hpp"

namespace bitkiln {
namespace {

// Real patterns take a few hundred steps on a module's name.
constexpr uint32_t kFirstTrySteps = 64;
constexpr uint32_t kMaxMatchSteps = 200'000;
constexpr uint32_t kMaxMatchKibibytes = 8192;

std::string message_of(int error) {
  std::array<char, 256> message{};
  pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(message.data()), message.size());
  return message.data();
}

// Making these costs more than most matches, so each thread keeps its own.
struct Matcher {
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};

  Matcher() {
    if (!context || !data) throw std::bad_alloc();
    pcre2_set_heap_limit(context.get(), kMaxMatchKibibytes);
  }
};

// Of the literal text in a pattern that has nothing else but ".", ".*", "^" and "$", as those do
// that quantizers write for single modules. Any other pattern requires nothing.
Signature required_by(std::string_view source) {
  const auto is_alphanumeric = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0;
  };
  Signature required;
  std::string literal;
  while (!source.empty()) {
    const char c = source.front();
    size_t length = 1;
    if (c == '\\' && source.size() > 1 && !is_alphanumeric(source[1])) {
      literal += source[1];
      length = 2;
    } else if (is_alphanumeric(c) || c == '_') {
      literal += c;
    } else if (c == '.' || c == '^' || c == '$') {
      required |= signature_of(std::exchange(literal, {}));
      length = source.starts_with(".*") ? 2 : 1;
    } else {
      return {};
    }
    source.remove_prefix(length);
  }
  return required | signature_of(literal);
}

}  // namespace

Signature signature_of(std::string_view text) {
  Signature signature;
  for (size_t i = 0; i < text.size(); ++i) {
    const uint32_t last = static_cast<unsigned char>(text[i]);
    signature.set(last);
    if (i == 0) continue;
    const uint32_t pair = static_cast<unsigned char>(text[i - 1]) << 8 | last;
    signature.set(pair * 0x9E3779B1U >> 24);  // Fibonacci hashing
  }
  return signature;
}

Pattern::Pattern(std::string_view source) : source_(source), required_(required_by(source)) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source_.c_str()), source_.size(),
                                   PCRE2_ANCHORED, &error, &offset, nullptr);
  if (code == nullptr) {
    fail<FormatError>("the pattern \"{}\" is invalid at position {}: {}", abridged(source), offset,
                      message_of(error));
  }
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  pcre2_pattern_info(code, PCRE2_INFO_FRAMESIZE, &step_bytes_);
  step_bytes_ += compiled_bytes();
}

bool Pattern::matches(std::string_view name) const {
  int64_t steps = 0;
  return matches(name, steps);
}

bool Pattern::matches(std::string_view name, int64_t& steps) const {
  thread_local const Matcher matcher;
  // A step takes longer with a long name or a large pattern, and then counts as several.
  const auto weight = static_cast<int64_t>(1 + name.size() / 128 + step_bytes_ / 1024);
  // PCRE2 does not tell how many steps it took, so the limit doubles until it is enough.
  int result = PCRE2_ERROR_MATCHLIMIT;
  for (uint32_t limit = 0; result == PCRE2_ERROR_MATCHLIMIT && limit < kMaxMatchSteps;) {
    limit = std::clamp(2 * limit, kFirstTrySteps, kMaxMatchSteps);
    steps += limit * weight;
    pcre2_set_match_limit(matcher.context.get(), limit);
    result = pcre2_match(static_cast<const pcre2_code*>(code_.get()),
                         reinterpret_cast<PCRE2_SPTR>(name.empty() ? "" : name.data()), name.size(),
                         0, 0, matcher.data.get(), matcher.context.get());
  }
  if (result < PCRE2_ERROR_NOMATCH) {
    fail<FormatError>("the pattern \"{}\" takes too much work to match against {}: {}",
                      abridged(source_), abridged(name), message_of(result));
  }
  return result >= 0;
}

size_t Pattern::compiled_bytes() const {
  size_t bytes = 0;
  pcre2_pattern_info(static_cast<const pcre2_code*>(code_.get()), PCRE2_INFO_SIZE, &bytes);
  return bytes;
}

}  // namespace bitkiln
