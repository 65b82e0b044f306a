#pragma once

#include "builder/flags.hpp"
#include "builder/inputs.hpp"
#include "builder/toolchain.hpp"
#include "jit/store.hpp"

namespace bitkiln::jit {

// How the sources of one language are compiled.
struct Language {
  Compiler compiler;
  Flags flags;
  Notes versions;  // of the compilers that take part, as notes on inputs
  bool cuda = false;
};

// One source, which makes one object.
struct Unit {
  fs::path source;
  const Language* language = nullptr;
  Key key;
  Anchors anchors;
};

// A request, resolved into keys and flags without running anything. It is all that a hit needs.
struct Plan {
  explicit Plan(const BuildRequest& request);
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  // A key for something that only depends on `fields` and on how `language` is compiled.
  Key key_for(std::string kind, std::string label, const Language& language,
              const Words& fields) const;

  // The accepted entry for `wanted`, if any, whose notes speak of `places`.
  std::optional<Entry> find(const Key& wanted, const Anchors& places);

  // In a unit's notes its source's directory is this anchor; the library's number them.
  static constexpr const char* kSourceAnchor = "source";
  static std::string numbered_anchor(size_t unit) { return text("{}{}", kSourceAnchor, unit); }

  const BuildRequest& request;
  Store store;
  std::optional<Inputs> inputs;
  std::optional<Language> cxx;
  std::optional<Language> cuda;
  bool uses_cuda = false;
  Notes context;  // what every product depends on
  std::vector<Unit> units;

  Notes recipe;  // the library's key, in parts that a miss can be explained by
  Key key;
  Anchors anchors;
};

// The note that names the library for which an entry was made.
constexpr const char* kOwnerNote = "owner";

}  // namespace bitkiln::jit
