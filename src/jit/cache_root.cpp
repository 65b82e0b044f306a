#include "jit/cache_root.hpp"

#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <mutex>

#include "base/environment.hpp"
#include "base/error.hpp"

namespace bitkiln::jit {
namespace {

constexpr const char* kTrustVariable = "BITKILN_CACHE_TRUST";

struct Account {
  std::string name;
  std::string home;
};

Account own_account() {
  std::array<char, 4096> buffer{};
  passwd record{};
  passwd* found = nullptr;
  ::getpwuid_r(::geteuid(), &record, buffer.data(), buffer.size(), &found);
  return found != nullptr ? Account{record.pw_name, record.pw_dir} : Account{};
}

std::string home_directory() {
  const std::string home = environment("HOME");
  return home.empty() ? own_account().home : home;
}

// Many distributions give each user a group of their own and a umask of 002. Group 0 is never
// private: containers put arbitrary users in it.
bool is_private_group(gid_t id) {
  std::array<char, 4096> buffer{};
  group record{};
  group* found = nullptr;
  ::getgrgid_r(id, &record, buffer.data(), buffer.size(), &found);
  return id != 0 && found != nullptr && record.gr_mem[0] == nullptr &&
         record.gr_name == own_account().name;
}

bool is_mounted_read_only(const fs::path& directory) {
  struct statvfs volume {};
  return ::statvfs(directory.c_str(), &volume) == 0 && (volume.f_flag & ST_RDONLY) != 0;
}

class Overflow {
 public:
  ~Overflow() {
    std::error_code ignored;
    if (maker_ == ::getpid()) fs::remove_all(root_, ignored);
  }

  fs::path root(bool make) {
    const std::lock_guard guard(mutex_);
    if (maker_ == ::getpid()) return root_;
    if (!make) return {};
    const std::string parent = environment("TMPDIR");
    std::string name = fs::absolute(parent.empty() ? "/tmp" : parent) / "bitkiln-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) {
      fail("neither the cache nor {} can be written ({}); set BITKILN_CACHE_DIR or TMPDIR",
           fs::path(name).parent_path().string(), system_error_text());
    }
    maker_ = ::getpid();
    return root_ = name;
  }

 private:
  std::mutex mutex_;
  fs::path root_;
  pid_t maker_ = 0;
};

Overflow& overflow() {
  static Overflow instance;
  return instance;
}

}  // namespace

fs::path default_cache_root() {
  const std::string chosen = environment("BITKILN_CACHE_DIR");
  if (const auto rest = below("~", chosen)) return fs::path(home_directory()) / *rest;
  if (!chosen.empty()) return chosen;
  const fs::path cache_home = environment("XDG_CACHE_HOME");
  if (cache_home.is_absolute()) return cache_home / "bitkiln";
  const fs::path home = home_directory();
  return home.empty() ? home : home / ".cache" / "bitkiln";
}

std::optional<std::string> why_untrusted(const fs::path& directory) {
  struct stat status {};
  if (::stat(directory.c_str(), &status) != 0 || !S_ISDIR(status.st_mode)) return std::nullopt;
  std::string reason;
  if (status.st_uid != ::geteuid() && status.st_uid != 0) {
    reason = text("it belongs to user {}", status.st_uid);
  } else if ((status.st_mode & S_IWOTH) != 0 ||
             ((status.st_mode & S_IWGRP) != 0 && !is_private_group(status.st_gid))) {
    reason = text("its mode is {:o}", status.st_mode & 07777);
  }
  if (reason.empty() || flag_variable(kTrustVariable) || is_mounted_read_only(directory)) {
    return std::nullopt;
  }
  return text(
      "the cache {} holds code, and other users can write to it ({}). Make it private, choose "
      "another with BITKILN_CACHE_DIR, or set {}=1 to trust them",
      directory.string(), reason, kTrustVariable);
}

mode_t forbidden_permissions() { return flag_variable(kTrustVariable) ? 0 : S_IWGRP | S_IWOTH; }

fs::path overflow_root() { return overflow().root(true); }

fs::path overflow_root_if_made() { return overflow().root(false); }

}  // namespace bitkiln::jit
