#pragma once

#include "builder/plan.hpp"
#include "builder/process.hpp"

namespace bitkiln::jit {

// The commands of a build. Each fills a draft and returns its notes.
class Steps {
 public:
  // Runs the compiler once, to learn its ways.
  Steps(Plan& plan, Progress& progress);

  bool can_precompile() const;
  Notes precompile(const Words& headers, const Draft& draft) const;

  // `precompiled` may be null.
  Notes compile(const Unit& unit, const Entry* precompiled, const Draft& draft) const;

  // Also writes compile_commands.json.
  Notes link(const std::vector<Entry>& objects, const Draft& draft) const;

 private:
  Words command_for(const Language& language,
                    const std::function<std::string(const fs::path&)>& spell) const;
  Outcome execute(Words words, const std::string& scratch) const;
  void check(const Outcome& outcome, const std::string& activity) const;
  // These return the files that the preprocessor read, and leave an object in `directory`.
  Words compile_cxx(const Unit& unit, const Words& extra, const fs::path& directory,
                    const Draft& draft) const;
  Words compile_cuda(const Unit& unit, const Words& extra, const fs::path& directory,
                     const Draft& draft) const;
  bool may_embed_files(const Unit& unit, const Words& files) const;
  Words embedded_files(const Unit& unit, const Draft& draft) const;
  Words run_linker(Words words, const Draft& draft) const;
  void record_linked(const Words& files, Notes& notes) const;
  Reading reading_of(Words files, const Language& language, const Anchors& anchors) const;
  Notes record(const Reading& reading, const Language& language) const;

  Plan& plan_;
  Progress& progress_;
  CompilerTraits traits_;
  std::vector<fs::path> cxx_search_path_;  // the user's
};

// The library's file within its entry.
fs::path library_file(const fs::path& files, const std::string& name);

}  // namespace bitkiln::jit
