#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

// XXH3, compiled once.
namespace bitkiln {

uint64_t hash_bytes(const void* data, size_t bytes);

// A 128-bit hash of bytes that come in pieces.
class Hasher {
 public:
  Hasher();
  ~Hasher();

  void add(std::string_view bytes);
  std::string finish() const;  // 32 hexadecimal digits

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bitkiln
