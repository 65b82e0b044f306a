#include "jit/store.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <random>
#include <thread>

#include "base/environment.hpp"
#include "base/error.hpp"

namespace bitkiln::jit {
namespace {

constexpr const char* kLayout = "store-v1";
constexpr size_t kDigestLength = 32;
constexpr int kAttempts = 8;
constexpr auto kLockPoll = std::chrono::milliseconds(10);

// Only names of this form are ever deleted, so whatever else is kept in the cache survives.
bool is_ours(const fs::path& path) {
  const std::string name = path.filename();
  return std::min(name.find_first_not_of("0123456789abcdef"), name.size()) == kDigestLength &&
         (name.size() == kDigestLength || name[kDigestLength] == '-');
}

std::vector<fs::path> our_directories(const fs::path& parent) {
  std::vector<fs::path> paths = children(parent);
  std::erase_if(paths, [](const fs::path& path) {
    std::error_code ignored;
    return !is_ours(path) || !fs::is_directory(fs::symlink_status(path, ignored));
  });
  return paths;
}

std::string random_name() {
  std::random_device random;
  return text("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

// The superuser too leaves alone a directory whose owner made it read-only.
bool is_writable(const fs::path& directory) {
  struct stat status {};
  return ::stat(directory.c_str(), &status) == 0 && (status.st_mode & S_IWUSR) != 0 &&
         ::faccessat(AT_FDCWD, directory.c_str(), W_OK, AT_EACCESS) == 0;
}

// Makes `path` and its parents, and says whether it can be written.
bool make_directory(const fs::path& path, mode_t mode = 0777 & ~forbidden_permissions()) {
  if (!is_present(path) && path.has_relative_path() && make_directory(path.parent_path(), mode)) {
    ::mkdir(path.c_str(), mode);
  }
  return is_writable(path);
}

bool make_in_store(const fs::path& top, const char* name) {
  if (top.empty()) return false;
  make_directory(top.parent_path(), 0700);
  return make_directory(top) && make_directory(top / name);
}

// Compilers create files by the umask, which may let others write.
void restrict_permissions(const fs::path& directory) {
  std::error_code ignored;
  const auto forbidden = static_cast<fs::perms>(forbidden_permissions());
  for (const fs::path& path : children(directory)) {
    fs::permissions(path, forbidden, fs::perm_options::remove, ignored);
    if (fs::is_directory(path, ignored)) restrict_permissions(path);
  }
}

std::optional<FileLock> take_if_unused(const fs::path& directory) {
  return FileLock::try_take(directory / "lease", FileLock::Kind::kExclusive);
}

bool is_unused(const fs::path& directory) { return take_if_unused(directory).has_value(); }

std::shared_ptr<const FileLock> take_lease(const fs::path& directory) {
  // An exclusive holder is deleting the entry, or for an instant asking whether it could.
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    if (auto lease = FileLock::try_take(directory / "lease", FileLock::Kind::kShared)) {
      return std::make_shared<FileLock>(std::move(*lease));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return nullptr;
}

void delete_if_unused(const fs::path& directory) {
  if (const auto unused = take_if_unused(directory)) {
    std::error_code ignored;
    // The lease goes last: without it, a newcomer could not tell that the files are going.
    for (const char* name : {"manifest", "files", "scratch"}) {
      fs::remove_all(directory / name, ignored);
    }
    fs::remove_all(directory, ignored);
  }
}

// Nothing for an entry that has been removed and only waits for its users to finish.
std::optional<Listed> describe(const fs::path& directory) {
  struct stat status {};
  if (::stat((directory / "manifest").c_str(), &status) != 0) return std::nullopt;
  Listed entry;
  entry.kind = directory.parent_path().parent_path().filename();
  entry.directory = directory;
  entry.last_used = static_cast<double>(status.st_mtim.tv_sec) +
                    static_cast<double>(status.st_mtim.tv_nsec) * 1e-9;
  const auto encoded = read_file(directory / "manifest");
  if (encoded && directory.filename().native().starts_with(digest(*encoded))) {
    entry.manifest = Manifest::decode(*encoded);
  }
  if (entry.manifest) entry.bytes = entry.manifest->bytes + status.st_size;
  return entry;
}

void describe_all(const fs::path& key_directory, std::vector<Listed>& entries) {
  for (const fs::path& directory : our_directories(key_directory)) {
    if (auto entry = describe(directory)) entries.push_back(std::move(*entry));
  }
}

std::vector<Listed> by_last_use(std::vector<Listed> entries) {
  std::sort(entries.begin(), entries.end(),
            [](const Listed& a, const Listed& b) { return a.last_used > b.last_used; });
  return entries;
}

std::vector<fs::path> key_directories(const fs::path& top) {
  std::vector<fs::path> directories;
  for (const fs::path& kind : children(top)) {
    if (kind.filename() == "drafts" || kind.filename() == "locks") continue;
    for (fs::path& key : our_directories(kind)) directories.push_back(std::move(key));
  }
  return directories;
}

void mark_used(const fs::path& directory) {
  if (!is_writable(directory)) return;
  // The kernel's own "now" moves in ticks of some milliseconds, too coarse to order uses by.
  std::error_code ignored;
  fs::last_write_time(directory / "manifest", fs::file_time_type::clock::now(), ignored);
}

// Renames the draft into `key_directory`, under a suffixed name if its own is taken by a removed
// or damaged entry that is still in use.
std::optional<fs::path> move_into(const fs::path& draft, const fs::path& key_directory,
                                  const std::string& name) {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const fs::path target = key_directory / (attempt == 0 ? name : name + "-" + random_name());
    if (make_directory(key_directory) && ::rename(draft.c_str(), target.c_str()) == 0) {
      return target;
    }
  }
  log(text("cannot publish in {}: {}", key_directory.string(), system_error_text()));
  return std::nullopt;
}

Draft overflow_draft() {
  auto draft = Store(overflow_root()).try_draft();
  if (!draft) fail("neither the cache nor {} can be written", overflow_root().string());
  return std::move(*draft);
}

bool ran_out_of_room(const Draft& draft, std::string_view failure) {
  const fs::path overflow = overflow_root_if_made();
  if (!overflow.empty() && below(overflow.native(), draft.files().native())) return false;
  // A linker that maps its output dies without saying why.
  constexpr uintmax_t kNearlyFull = 1 << 20;
  std::error_code ignored;
  return failure.find("No space left on device") != std::string::npos ||
         failure.find("Disk quota exceeded") != std::string::npos ||
         fs::space(draft.files(), ignored).available < kNearlyFull;
}

bool is_intact(const Listed& entry) {
  try {
    return entry.manifest &&
           Manifest::of(entry.directory / "files").checksum == entry.manifest->checksum;
  } catch (const Error&) {
    return false;
  }
}

void remove_or_fail(const Listed& entry) {
  if (!Store::remove(entry)) fail("cannot remove {}: it is read-only", entry.directory.string());
}

std::vector<Listed> remove_all(std::vector<Listed> entries) {
  for (const Listed& entry : entries) remove_or_fail(entry);
  return entries;
}

}  // namespace

Draft::Draft(Draft&& other) noexcept : entry_(std::exchange(other.entry_, {})) {}

Draft::~Draft() {
  std::error_code ignored;
  if (!entry_.directory.empty()) fs::remove_all(entry_.directory, ignored);
}

Store::Store(const fs::path& root) {
  if (root.empty()) return;
  *this = unchecked(root);
  for (const fs::path& directory : {root_, top_}) {
    if (const auto reason = why_untrusted(directory)) throw Error(*reason);
  }
}

Store Store::unchecked(const fs::path& root) {
  Store store{fs::path()};
  if (root.empty()) return store;
  store.root_ = fs::absolute(root);
  store.top_ = store.root_ / kLayout;
  return store;
}

std::optional<Entry> Store::find(const Key& key, const Accept& accept) const {
  for (Listed& listed : list(key)) {
    if (listed.manifest && !accept(listed.manifest->notes)) continue;
    auto lease = take_lease(listed.directory);
    if (!lease) continue;
    if (is_intact(listed)) {
      mark_used(listed.directory);
      return Entry{listed.directory, std::move(*listed.manifest), std::move(lease)};
    }
    lease.reset();
    log(text("{} {} is damaged: {}", key.kind, key.label, listed.directory.string()));
    remove(listed);
  }
  return std::nullopt;
}

fs::path Store::lock_path(const Key& key) const {
  return top_ / "locks" / (key.digest + "-" + key.kind);
}

std::optional<FileLock> Store::lock(const Key& key,
                                    const std::function<bool(double)>& keep_waiting) const {
  if (!make_in_store(top_, "locks")) return FileLock();
  const auto start = std::chrono::steady_clock::now();
  while (true) {
    if (auto lock = FileLock::try_take(lock_path(key), FileLock::Kind::kTransient)) return lock;
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (!keep_waiting(waited.count())) return std::nullopt;
    std::this_thread::sleep_for(kLockPoll);
  }
}

std::optional<Draft> Store::try_draft() const {
  if (!make_in_store(top_, "drafts")) return std::nullopt;
  // Until it has its lease, a new draft looks abandoned, and a sweep may take it away.
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    Draft draft(Entry{top_ / "drafts" / random_name(), {}, nullptr});
    const fs::path& directory = draft.entry_.directory;
    if (!make_directory(directory) || !take_if_unused(directory)) continue;
    draft.entry_.lease = take_lease(directory);
    if (!draft.entry_.lease || !is_present(directory / "lease")) continue;
    if (make_directory(draft.files()) && make_directory(draft.scratch())) return draft;
  }
  return std::nullopt;
}

Draft Store::draft() const {
  if (auto draft = try_draft()) return std::move(*draft);
  log(text("the cache {} cannot be written; using a temporary directory", root_.string()));
  return overflow_draft();
}

std::optional<Draft> Store::draft_elsewhere(const Draft& draft, const Key& key,
                                            std::string_view failure) const {
  if (!ran_out_of_room(draft, failure)) return std::nullopt;
  warn(text("the cache {} is full; {} will not be kept", root_.string(), key.label));
  return overflow_draft();
}

Entry Store::publish(Draft draft, const Key& key, Notes notes) const {
  const int64_t cap = size_cap();
  Entry& entry = draft.entry_;
  std::error_code ignored;
  fs::remove_all(draft.scratch(), ignored);
  entry.manifest = Manifest::of(draft.files());
  entry.manifest.label = key.label;
  entry.manifest.notes = std::move(notes);
  restrict_permissions(entry.directory);
  sweep();
  try {
    const std::string encoded = entry.manifest.encode();
    write_file(entry.directory / "manifest", encoded);
    mark_used(entry.directory);
    const fs::path top = entry.directory.parent_path().parent_path();  // or the temporary store's
    entry.directory = move_into(entry.directory, top / key.kind / key.digest, digest(encoded))
                          .value_or(entry.directory);
  } catch (const Error& error) {
    log(error.what());
  }
  evict_to(cap, false);
  return std::exchange(entry, {});
}

Entry Store::make(const Key& key, const Produce& produce) const {
  std::optional<Draft> attempt = draft();
  Notes notes;
  try {
    notes = produce(*attempt);
  } catch (const Error& error) {
    std::optional<Draft> elsewhere = draft_elsewhere(*attempt, key, error.what());
    if (!elsewhere) throw;
    attempt.emplace(std::move(*elsewhere));
    notes = produce(*attempt);
  }
  return publish(std::move(*attempt), key, std::move(notes));
}

std::vector<Listed> Store::list() const {
  std::vector<Listed> entries;
  for (const fs::path& directory : key_directories(top_)) describe_all(directory, entries);
  return by_last_use(std::move(entries));
}

std::vector<Listed> Store::list(const Key& key) const {
  std::vector<Listed> entries;
  for (const fs::path& root : {root_, overflow_root_if_made()}) {
    if (!root.empty()) describe_all(root / kLayout / key.kind / key.digest, entries);
  }
  return by_last_use(std::move(entries));
}

std::vector<Listed> Store::damaged() const {
  std::vector<Listed> entries = list();
  // One that another process removed meanwhile is not damaged.
  std::erase_if(entries, [](const Listed& entry) {
    return is_intact(entry) || !is_present(entry.directory / "manifest");
  });
  return entries;
}

std::vector<Listed> Store::prune(int64_t bytes) const {
  sweep();
  std::vector<Listed> removed = remove_all(damaged());
  for (Listed& entry : evict_to(bytes, true)) removed.push_back(std::move(entry));
  return removed;
}

std::vector<Listed> Store::clear() const {
  sweep();
  return remove_all(list());
}

bool Store::remove(const Listed& entry) {
  if (!is_writable(entry.directory)) return !is_present(entry.directory);
  if (::unlink((entry.directory / "manifest").c_str()) != 0 && errno != ENOENT) return false;
  delete_if_unused(entry.directory);
  ::rmdir(entry.directory.parent_path().c_str());
  return true;
}

std::vector<Listed> Store::evict_to(int64_t bytes, bool on_request) const {
  std::vector<Listed> entries = list();
  int64_t total = 0;
  for (const Listed& entry : entries) total += entry.bytes;
  std::vector<Listed> evicted;
  for (auto entry = entries.rbegin(); entry != entries.rend() && total > bytes; ++entry) {
    if (on_request) {
      remove_or_fail(*entry);
    } else if (!is_unused(entry->directory) || !remove(*entry)) {
      continue;
    }
    total -= entry->bytes;
    log(text("evicted {}", entry->directory.string()));
    evicted.push_back(std::move(*entry));
  }
  return evicted;
}

void Store::sweep() const {
  if (!is_writable(top_)) return;
  for (const fs::path& draft : our_directories(top_ / "drafts")) delete_if_unused(draft);
  for (const fs::path& lock : children(top_ / "locks")) {
    if (is_ours(lock)) FileLock::try_take(lock, FileLock::Kind::kTransient);
  }
  for (const fs::path& key : key_directories(top_)) {
    for (const fs::path& directory : our_directories(key)) {
      if (is_present(directory / "manifest")) continue;
      delete_if_unused(directory);
      ::rmdir(key.c_str());
    }
  }
}

int64_t Store::size_cap() {
  const char* variable = "BITKILN_CACHE_MAX_SIZE";
  const std::string size = environment(variable);
  return parse_size(size.empty() ? "10G" : size, variable);
}

void check_miss_allowed(const Key& key, const fs::path& root) {
  if (flag_variable("BITKILN_CACHE_ONLY")) {
    fail("{} {} is not in the cache {}, and BITKILN_CACHE_ONLY forbids making it", key.kind,
         key.label, root.string());
  }
}

}  // namespace bitkiln::jit
