#include "formats/pattern.hpp"

#include <pcre2.h>

#include <array>
#include <cstdint>
#include <new>

#include "core/error.hpp"
#include "formats/json.hpp"

namespace bitkiln {
namespace {

// Real patterns take a few hundred steps on a module's name.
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
    pcre2_set_match_limit(context.get(), kMaxMatchSteps);
    pcre2_set_heap_limit(context.get(), kMaxMatchKibibytes);
  }
};

}  // namespace

Pattern::Pattern(std::string_view source) : source_(source) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source_.c_str()), source_.size(),
                                   PCRE2_ANCHORED, &error, &offset, nullptr);
  if (code == nullptr) {
    fail<FormatError>("the pattern \"{}\" is invalid at position {}: {}", abridged(source), offset,
                      message_of(error));
  }
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
}

bool Pattern::matches(std::string_view name) const {
  thread_local const Matcher matcher;
  const int result = pcre2_match(static_cast<const pcre2_code*>(code_.get()),
                                 reinterpret_cast<PCRE2_SPTR>(name.empty() ? "" : name.data()),
                                 name.size(), 0, 0, matcher.data.get(), matcher.context.get());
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
