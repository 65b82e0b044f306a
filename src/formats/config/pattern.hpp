#pragma once

#include <bitset>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace bitkiln {

// The characters of a text and its pairs of neighbouring ones, hashed. A text that lacks a bit of
// another's signature cannot contain it.
using Signature = std::bitset<256>;
Signature signature_of(std::string_view text);

// A regular expression as Python's re.match applies it: anchored at the start only. It comes from a
// checkpoint, so its size and the work of a match are limited. Failures are FormatErrors.
class Pattern {
 public:
  explicit Pattern(std::string_view source);

  bool matches(std::string_view name) const;
  // Also adds to `steps` a bound on its work, even if it fails.
  bool matches(std::string_view name, int64_t& steps) const;

  // A far quicker test, which is true for the signature of every name that matches. It lets a
  // config have a pattern for each of thousands of modules.
  bool may_match(const Signature& name) const { return (required_ & ~name).none(); }

  size_t compiled_bytes() const;

 private:
  std::string source_;
  std::shared_ptr<void> code_;
  Signature required_;
  size_t step_bytes_ = 0;  // that one step may read or copy, besides the name
};

}  // namespace bitkiln
