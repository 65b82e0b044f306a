#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace bitkiln {

// A regular expression as Python's re.match applies it: anchored at the start only. It comes from a
// checkpoint, so its size and the work of a match are limited. Failures are FormatErrors.
class Pattern {
 public:
  explicit Pattern(std::string_view source);

  bool matches(std::string_view name) const;
  size_t compiled_bytes() const;

 private:
  std::string source_;
  std::shared_ptr<void> code_;
};

}  // namespace bitkiln
