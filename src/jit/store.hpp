#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "jit/cache_root.hpp"
#include "jit/file_lock.hpp"
#include "jit/manifest.hpp"

namespace bitkiln::jit {

// What is known of a product before it is made. One key may have several entries, which differ in
// what only making them reveals (the compiler, the headers it read); their notes tell them apart.
struct Key {
  std::string kind;    // "cubin", "object", "library", ...
  std::string digest;  // of the request
  std::string label;   // for people
};

// A directory of files that never changes.
struct Entry {
  fs::path directory;
  Manifest manifest;
  std::shared_ptr<const FileLock> lease;  // while a copy lives, no clean-up deletes the files

  fs::path files() const { return directory / "files"; }
};

// An entry being written. Unless it is published, it is deleted: at once, or, if its process is
// killed, by the next one that writes to the store.
class Draft {
 public:
  Draft(Draft&& other) noexcept;
  Draft& operator=(Draft&&) = delete;
  ~Draft();

  fs::path files() const { return entry_.files(); }
  fs::path scratch() const { return entry_.directory / "scratch"; }  // is not published

 private:
  friend class Store;
  explicit Draft(Entry entry) : entry_(std::move(entry)) {}

  Entry entry_;
};

// An entry as a listing shows it, unchecked and without a lease.
struct Listed {
  std::string kind;
  fs::path directory;
  std::optional<Manifest> manifest;  // nothing if it is damaged
  int64_t bytes = 0;
  double last_used = 0;  // seconds since 1970
};

// The only code that writes the cache:
//
//   <root>/store-v1/<kind>/<key>/<digest of the manifest>/{manifest, lease, files/}
//   <root>/store-v1/{drafts, locks}/
//
// An entry appears by one rename, and is checked against its checksum each time it is found.
// Finding waits for nobody and needs no write access.
class Store {
 public:
  using Accept = std::function<bool(const Notes&)>;
  using Produce = std::function<Notes(const Draft&)>;

  // Creates nothing. Throws if other users can write to `root`.
  explicit Store(const fs::path& root = default_cache_root());

  // For listing and removing, which load no code.
  static Store unchecked(const fs::path& root);

  const fs::path& root() const { return root_; }

  // Where the entries of `key` go.
  fs::path directory_of(const Key& key) const { return top_ / key.kind / key.digest; }

  // The most recently used entry that is intact and that `accept` takes.
  std::optional<Entry> find(const Key& key, const Accept& accept) const;

  // The right to make an entry for `key`, so that a crowd makes it once. Calls `keep_waiting`
  // with the seconds waited so far while another has it, and gives nothing once that says no.
  std::optional<FileLock> lock(const Key& key,
                               const std::function<bool(double)>& keep_waiting) const;
  fs::path lock_path(const Key& key) const;

  // Nothing if the cache cannot be written.
  std::optional<Draft> try_draft() const;

  // Falls back on a temporary store, which lasts as long as the process and which find() searches.
  Draft draft() const;

  // A draft in the temporary store, if `failure`, met while filling `draft`, may have been for
  // want of room in the cache.
  std::optional<Draft> draft_elsewhere(const Draft& draft, const Key& key,
                                       std::string_view failure) const;

  // Also evicts down to the size cap. If the file system refuses the rename, the entry stays where
  // it was written and serves its maker all the same.
  Entry publish(Draft draft, const Key& key, Notes notes) const;

  // Drafts, produces and publishes; on a full disk, once more in the temporary store.
  Entry make(const Key& key, const Produce& produce) const;

  // Most recently used first.
  std::vector<Listed> list() const;
  std::vector<Listed> list(const Key& key) const;

  // Reads every file.
  std::vector<Listed> damaged() const;

  // No lookup finds the entry afterwards. Files that a process is using stay until it lets go.
  // False if the cache cannot be written.
  static bool remove(const Listed& entry);

  // Removes leftovers, damaged entries, and then the least recently used until at most `bytes`
  // remain. Returns the entries that it removed.
  std::vector<Listed> prune(int64_t bytes) const;
  std::vector<Listed> clear() const;

  // BITKILN_CACHE_MAX_SIZE, or 10 GiB.
  static int64_t size_cap();

 private:
  // Unless the user asked for it, this passes over entries that are in use or read-only.
  std::vector<Listed> evict_to(int64_t bytes, bool on_request) const;

  // Deletes what killed processes left, and removed entries that are no longer in use.
  void sweep() const;

  fs::path root_;
  fs::path top_;  // <root>/store-v1; empty if there is no root
};

// Throws if BITKILN_CACHE_ONLY forbids making what `key` names.
void check_miss_allowed(const Key& key, const fs::path& root);

}  // namespace bitkiln::jit
