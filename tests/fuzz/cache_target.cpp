#include "base/error.hpp"
#include "fuzz/targets.hpp"
#include "jit/store.hpp"
#include "support/temporary_directory.hpp"

// An input is an entry's manifest, then its one file. The entry is given the name that its manifest
// asks for, so that checking the name does not hide the parser.
namespace bitkiln::testing {
namespace {

constexpr std::string_view kFileSeparator = "<file>";

const jit::Key& key() {
  static const jit::Key only{"cubin", jit::digest("request"), "label"};
  return only;
}

std::vector<std::string> seeds() {
  const TemporaryDirectory root;
  const jit::Entry entry = jit::Store(root.path()).make(key(), [](const jit::Draft& draft) {
    jit::write_file(draft.files() / "kernel", "image");
    return jit::Notes{{"nvrtc", "13000"}, {"file @0/a.h", "digest"}};
  });
  return {
      text("{}{}image", jit::read_file(entry.directory / "manifest").value_or(""), kFileSeparator)};
}

bool accepts(std::string_view bytes) {
  const std::string_view manifest = bytes.substr(0, bytes.find(kFileSeparator));
  bytes.remove_prefix(std::min(bytes.size(), manifest.size() + kFileSeparator.size()));
  const TemporaryDirectory root;
  const jit::Store store(root.path());
  const jit::fs::path entry =
      store.directory_of(key()).lexically_relative(root.path()) / jit::digest(manifest);
  root.write(entry / "manifest", manifest);
  root.write(entry / "files" / "kernel", bytes);
  const bool sound = store.damaged().empty();
  const bool found = store.find(key(), [](const jit::Notes&) { return true; }).has_value();
  if (found != sound) fail("a lookup and a verification disagree");
  store.prune(0);
  if (!store.list().empty()) fail("an entry outlived pruning");
  return found;
}

}  // namespace

FuzzTarget cache_target() { return {"cache", seeds, accepts}; }

}  // namespace bitkiln::testing
