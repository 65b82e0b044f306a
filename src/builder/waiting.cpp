#include "builder/waiting.hpp"

#include <algorithm>
#include <charconv>

#include "builder/process.hpp"
#include "builder/words.hpp"

namespace bitkiln::jit {
namespace {

constexpr const char* kVariable = "GPTQMODEL_TORCH_OPS_LOCK_TIMEOUT";

// GPTQModel's reading of its variable: negative is one try, and unreadable is ten minutes.
double patience_seconds() {
  const std::string setting(trimmed(environment(kVariable)));
  if (setting.empty()) return command_timeout_seconds();
  double seconds = 0;
  const char* end = setting.data() + setting.size();
  return std::from_chars(setting.data(), end, seconds).ptr == end ? std::max(seconds, 0.0) : 600;
}

}  // namespace

FileLock wait_for_turn(const Store& store, const Key& key, Progress& progress) {
  const double patience = patience_seconds();
  auto lock = store.lock(key, [&](double waited) {
    progress.throw_if_cancelled();
    progress.update([&](auto& state) { state.activity = "waiting for another build"; });
    return waited < patience;
  });
  if (!lock) {
    fail<Interrupted>(
        "timed out after {} s waiting for another build of {}, which holds {}; {} sets the limit",
        patience, key.label, store.lock_path(key).string(), kVariable);
  }
  return std::move(*lock);
}

}  // namespace bitkiln::jit
