#pragma once

#include <stdexcept>
#include <utility>

#include "base/text.hpp"

namespace bitkiln {

// Every failure of the library.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A checkpoint, a configuration or a stored weight that cannot be read.
class FormatError : public Error {
 public:
  using Error::Error;
};

template <class Failure = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> pattern, Args&&... args) {
  throw Failure(text(pattern, std::forward<Args>(args)...));
}

}  // namespace bitkiln
