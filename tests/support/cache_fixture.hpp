#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <map>

#include "jit/store.hpp"
#include "support/temporary_directory.hpp"

namespace bitkiln::jit {

// A private directory, with the default cache inside it.
class WithCache : public ::testing::Test {
 protected:
  void SetUp() override {
    set("BITKILN_CACHE_DIR", cache());
    for (const char* variable :
         {"BITKILN_CACHE_ONLY", "BITKILN_CACHE_TRUST", "BITKILN_CACHE_MAX_SIZE", "BITKILN_LOG"}) {
      set(variable, "");
    }
  }

  void TearDown() override {
    for (const auto& [name, value] : saved_) {
      value ? ::setenv(name.c_str(), value->c_str(), 1) : ::unsetenv(name.c_str());
    }
    set_writable(directory(), true);
  }

  const fs::path& directory() const { return temporary_.path(); }
  fs::path cache() const { return directory() / "cache"; }

  void set(const std::string& name, const std::string& value) {
    const char* old = std::getenv(name.c_str());
    saved_.emplace(name, old != nullptr ? std::optional<std::string>(old) : std::nullopt);
    ::setenv(name.c_str(), value.c_str(), 1);
  }

  static void set_writable(const fs::path& path, bool writable) {
    fs::permissions(path, fs::perms::owner_write,
                    writable ? fs::perm_options::add : fs::perm_options::remove);
    for (const fs::path& child : children(path)) set_writable(child, writable);
  }

  // Every path in the directory, with the time of its last change.
  std::map<fs::path, fs::file_time_type> snapshot() const {
    std::map<fs::path, fs::file_time_type> times;
    for (const auto& item : fs::recursive_directory_iterator(directory())) {
      times[item.path()] = item.last_write_time();
    }
    return times;
  }

 private:
  testing::TemporaryDirectory temporary_;
  std::map<std::string, std::optional<std::string>> saved_;
};

inline ::testing::AssertionResult has(const std::string& whole, const std::string& part) {
  if (whole.find(part) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "'" << part << "' is not in '" << whole << "'";
}

template <class Body>
std::string failure_of(const Body& body) {
  try {
    body();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no failure";
}

}  // namespace bitkiln::jit
