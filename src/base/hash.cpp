#include "base/hash.hpp"

#include <xxhash.h>

#include "base/text.hpp"

namespace bitkiln {

uint64_t hash_bytes(const void* data, size_t bytes) { return XXH3_64bits(data, bytes); }

struct Hasher::State : XXH3_state_t {};

Hasher::Hasher() : state_(std::make_unique<State>()) { XXH3_128bits_reset(state_.get()); }

Hasher::~Hasher() = default;

void Hasher::add(std::string_view bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
}

std::string Hasher::finish() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return text("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace bitkiln
