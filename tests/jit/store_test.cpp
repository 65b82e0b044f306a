#include "jit/store.hpp"

#include <sys/stat.h>

#include "base/environment.hpp"
#include "base/error.hpp"
#include "support/cache_fixture.hpp"

namespace bitkiln::jit {
namespace {

Key key_of(const std::string& name) { return {"object", digest(name), name}; }

Entry put(const std::string& name, const std::string& content = "content",
          const Notes& notes = {}) {
  return Store().make(key_of(name), [&](const Draft& draft) {
    write_file(draft.files() / "file", content);
    return notes;
  });
}

std::optional<Entry> get(const std::string& name) {
  return Store().find(key_of(name), [](const Notes&) { return true; });
}

using StoreTest = WithCache;

TEST_F(StoreTest, NotesTellTheEntriesOfOneKeyApart) {
  const Notes odd = {{"path \xff\n", "a"}, {"", ""}};
  put("k", "first", odd);
  put("k", "second", {{"other", "b"}});
  const auto found = Store().find(key_of("k"), [&](const Notes& notes) { return notes == odd; });
  ASSERT_TRUE(found);
  EXPECT_EQ(read_file(found->files() / "file"), "first");
  EXPECT_FALSE(get("another"));
}

TEST_F(StoreTest, NoKindOfDamageIsEverFound) {
  const std::vector<std::function<void(const fs::path&)>> damages = {
      [](const fs::path& entry) { fs::resize_file(entry / "files/file", 3); },
      [](const fs::path& entry) { write_file(entry / "files/file", "contenT"); },
      [](const fs::path& entry) { fs::remove(entry / "files/file"); },
      [](const fs::path& entry) { fs::rename(entry / "files/file", entry / "files/other"); },
      [](const fs::path& entry) { write_file(entry / "files/extra", ""); },
      [](const fs::path& entry) { fs::create_symlink("file", entry / "files/link"); },
      [](const fs::path& entry) { fs::resize_file(entry / "manifest", 0); },
      [](const fs::path& entry) { fs::resize_file(entry / "manifest", 500); }};
  for (const auto& damage : damages) {
    const fs::path entry = put("k").directory;
    ASSERT_TRUE(get("k"));
    damage(entry);
    EXPECT_EQ(Store().damaged().size(), 1);
    EXPECT_FALSE(get("k"));
    EXPECT_FALSE(is_present(entry));
  }
}

TEST_F(StoreTest, TheLeastRecentlyUsedGoesFirst) {
  set("BITKILN_CACHE_MAX_SIZE", "3.5K");
  for (const char* name : {"a", "b", "c"}) put(name, std::string(1024, 'x'));
  ASSERT_TRUE(get("a"));
  put("d", std::string(1024, 'x'));
  EXPECT_FALSE(get("b"));
  EXPECT_TRUE(get("a") && get("c") && get("d"));
}

TEST_F(StoreTest, AnEntryLargerThanTheCapStillServesItsMaker) {
  set("BITKILN_CACHE_MAX_SIZE", "1");
  EXPECT_EQ(read_file(put("k").files() / "file"), "content");
}

TEST_F(StoreTest, ClearingSparesFilesInUseUntilTheyAreLetGo) {
  std::optional<Entry> held = put("k");
  const fs::path file = held->files() / "file";
  const Draft draft = Store().draft();
  EXPECT_EQ(Store().clear().size(), 1);
  EXPECT_FALSE(get("k"));
  EXPECT_EQ(read_file(file), "content");
  EXPECT_TRUE(is_present(draft.files()));

  put("k");  // the same contents, whose name is still taken
  EXPECT_TRUE(get("k"));
  held.reset();
  Store().prune(Store::size_cap());
  EXPECT_FALSE(is_present(file));
  EXPECT_TRUE(get("k"));
}

TEST_F(StoreTest, ClearingDeletesOnlyWhatTheStoreWrote) {
  const fs::path entry = put("k").directory;
  const std::vector<fs::path> foreign = {
      cache() / "notes", cache() / "store-v1/object/notes", cache() / "store-v1/drafts/notes",
      cache() / "store-v1/locks/notes", entry.parent_path() / "notes"};
  fs::create_directory(cache() / "store-v1/locks");
  for (const fs::path& path : foreign) write_file(path, "mine");
  Store().clear();
  EXPECT_FALSE(is_present(entry));
  for (const fs::path& path : foreign) EXPECT_EQ(read_file(path), "mine") << path;
}

TEST_F(StoreTest, ItIsPrivateWhateverTheUmask) {
  const mode_t old = ::umask(0);
  put("k");
  ::umask(old);
  EXPECT_EQ(fs::status(cache()).permissions(), fs::perms::owner_all);
  for (const auto& [path, time] : snapshot()) {
    EXPECT_EQ(fs::status(path).permissions() & (fs::perms::group_write | fs::perms::others_write),
              fs::perms::none)
        << path;
  }
}

TEST_F(StoreTest, WithoutAWritableCacheEntriesLastAsLongAsTheProcess) {
  set_writable(directory(), false);
  put("unwritable");
  const auto found = get("unwritable");
  ASSERT_TRUE(found);
  EXPECT_EQ(read_file(found->files() / "file"), "content");
  EXPECT_TRUE(snapshot().empty());
}

TEST_F(StoreTest, AFailedProducerLeavesNothing) {
  const auto produce = [](const Draft& draft) -> Notes {
    write_file(draft.files() / "half", "x");
    fail("broken");
  };
  EXPECT_EQ(failure_of([&] { Store().make(key_of("k"), produce); }), "broken");
  EXPECT_TRUE(children(cache() / "store-v1/drafts").empty());
}

TEST_F(StoreTest, LocksAreByKey) {
  const auto never_wait = [](double) { return false; };
  const auto held = Store().lock(key_of("a"), never_wait);
  EXPECT_TRUE(held);
  EXPECT_FALSE(Store().lock(key_of("a"), never_wait));
  EXPECT_TRUE(Store().lock(key_of("b"), never_wait));
}

TEST(Sizes, AreReadOrRefused) {
  EXPECT_EQ(parse_size("4096", "size"), 4096);
  EXPECT_EQ(parse_size(" 1.5 GiB ", "size"), 3 << 29);
  EXPECT_EQ(parse_size("2mb", "size"), 2 << 20);
  for (const char* bad : {"", "-1", "ten", "5X", "5GG", "nan"}) {
    EXPECT_THROW(parse_size(bad, "size"), Error) << bad;
  }
}

}  // namespace
}  // namespace bitkiln::jit
