#pragma once

#include <chrono>
#include <map>
#include <mutex>

#include "builder/flags.hpp"
#include "builder/request.hpp"

namespace bitkiln::jit {

// A file changed while a compiler may have been reading it, so the result cannot be trusted.
class InputChanged : public Interrupted {
 public:
  using Interrupted::Interrupted;
};

// What a compile read, as the compiler lists it.
struct Reading {
  Words files;
  Anchors anchors;
  std::vector<fs::path> search_path;         // the user's
  std::vector<fs::path> system_directories;  // the compiler's
};

// Writes what a product was made from into notes, and tells whether such notes still hold:
//
//   file @<anchor>/x.h     its digest
//   exists @<anchor>/y.h   yes or no, for a path that would be included if it appeared or vanished
//   location @<anchor>     where it was, if a file was read that no anchor leads to
//   version <name>         of a header set or a compiler; holds too where there is none now
//   input <path>           the digest of a system header, or of a file that the linker or the
//                          assembler read. Without a compiler, it holds too if the file is gone
//   program <path>         the digest of a part of the compiler; holds too without a compiler
//   variable <name>        its value; holds too without a compiler
//
// One object serves one build and its threads, and reads each file once.
class Inputs {
 public:
  Inputs(std::vector<HeaderSet> header_sets, Notes compilers);

  const std::vector<HeaderSet>& header_sets() const { return header_sets_; }

  // The file's digest, or kMissing.
  static constexpr const char* kMissing = "missing";
  std::string contents(const fs::path& path);

  // Throws InputChanged if one of the user's files has changed since this object was made.
  Notes record(const Reading& reading);

  // The same for a file in which no header is named, such as an archive.
  void record_input(const fs::path& path, Notes& notes);
  // And for one that the assembler may have found by searching.
  void record_embedded(const fs::path& path, const Reading& reading, Notes& notes);

  // The first thing that is no longer as noted, in words. Other notes are ignored.
  std::optional<std::string> first_change(const Notes& notes, const Anchors& anchors);

 private:
  void record_user_file(const fs::path& path, const Reading& reading, Notes& notes);

  std::vector<HeaderSet> header_sets_;
  Notes versions_;
  bool has_compiler_;
  std::chrono::system_clock::time_point start_ = std::chrono::system_clock::now();
  std::mutex mutex_;
  std::map<std::string, std::string> contents_;
};

// Notes where a library of the same name as `library` could appear, and be linked in its place.
void record_absent_rivals(const fs::path& library, const Words& search_path, Notes& notes);

// Copies `from`'s notes on inputs to `to`, with one anchor renamed.
void merge_inputs(const Notes& from, const std::string& old_anchor, const std::string& new_anchor,
                  Notes& to);

// Whether the notes name any of the user's files.
bool reads_user_files(const Notes& notes);

}  // namespace bitkiln::jit
