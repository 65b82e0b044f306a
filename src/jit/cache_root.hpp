#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "jit/files.hpp"

namespace bitkiln::jit {

// BITKILN_CACHE_DIR, else `bitkiln` under the XDG cache home. Empty for a user without a home.
fs::path default_cache_root();

// Why code must not be loaded from `directory`: who else can write there. Nothing if it is safe,
// absent, or trusted through BITKILN_CACHE_TRUST.
std::optional<std::string> why_untrusted(const fs::path& directory);

// The permission bits that nothing inside a cache may have.
mode_t forbidden_permissions();

// A private directory for what the cache cannot take, removed when the process exits.
fs::path overflow_root();

// Empty until this process has called overflow_root().
fs::path overflow_root_if_made();

}  // namespace bitkiln::jit
