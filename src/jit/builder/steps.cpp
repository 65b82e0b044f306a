#include "jit/builder/steps.hpp"

#include <algorithm>

#include "jit/builder/compile_commands.hpp"
#include "jit/builder/includes.hpp"
#include "jit/builder/plain_paths.hpp"
#include "jit/builder/words.hpp"

namespace bitkiln::jit {
namespace {

constexpr const char* kObject = "unit.o";
constexpr const char* kDependencies = "unit.d";
constexpr const char* kPrefix = "prefix.h";
constexpr const char* kPrecompiled = "prefix.h.gch";

std::string as_it_is(const fs::path& path) { return path; }

Words output_flags(const fs::path& output, const fs::path& scratch) {
  return {"-o", output, "-MD", "-MF", scratch / kDependencies, "-MT", "unit"};
}

Words macro_flags(const Host& host) {
  Words flags;
  for (const std::string& macro : host.macros) flags.push_back("-D" + macro);
  return flags;
}

void require_output(const fs::path& path, const Outcome& outcome) {
  if (!is_present(path)) {
    fail("the compiler did not write {}\n{}", path.string(), outcome.output);
  }
}

Words files_read(const Draft& draft, const Outcome& outcome, bool cuda) {
  require_output(draft.scratch() / kDependencies, outcome);
  return parse_dependencies(read_file(draft.scratch() / kDependencies).value_or(""), !cuda);
}

void drop_below(const fs::path& directory, Words& files) {
  std::erase_if(files, [&](const std::string& file) { return below(directory.native(), file); });
}

// Writes a CUDA source in `directory` that only includes `file`.
fs::path including(const std::string& file, const fs::path& directory) {
  fs::path source = resolved(directory) / "unit.cu";
  if (!PlainPaths::is_plain(source.native())) {
    fail("nvcc needs a cache or a TMPDIR whose path has only letters, digits and /._+-, not {}",
         directory.string());
  }
  const bool has_quote = file.find('"') != std::string::npos;
  write_file(source, has_quote ? text("#include <{}>\n", file) : text("#include \"{}\"\n", file));
  return source;
}

bool blames_precompiled_header(std::string_view message) {
  return message.find(kPrecompiled) != std::string::npos ||
         message.find("precompiled header") != std::string::npos ||
         message.find("PCH") != std::string::npos;
}

}  // namespace

fs::path library_file(const fs::path& files, const std::string& name) {
  return files / (name + ".so");
}

Steps::Steps(Plan& plan, Progress& progress)
    : plan_(plan), progress_(progress), traits_(probe(plan.cxx->compiler, progress)) {}

Words Steps::command_for(const Language& language,
                         const std::function<std::string(const fs::path&)>& spell) const {
  Words words = language.compiler.require();
  append(words, language.flags.render(spell));
  if (language.cuda && !environment("CXX").empty() &&
      !any_starts_with(words, {"-ccbin", "--compiler-bindir"})) {
    // nvcc takes one program: the compiler, not a launcher before it or a flag after it.
    const Words& host = plan_.cxx->compiler.command;
    append(words, {"-ccbin", spell(*std::find_if(host.rbegin(), host.rend(), [](const auto& word) {
                     return !word.starts_with('-');
                   }))});
  }
  return words;
}

Outcome Steps::execute(Words words, const std::string& scratch) const {
  if (plan_.request.verbose) warn(join(words));
  // With its temporary files in the draft, a killed compiler leaves nothing behind. Its messages
  // are in English so that a full disk can be told from a faulty source.
  return run({std::move(words), {{"TMPDIR", scratch}, {"LC_ALL", "C"}}}, progress_);
}

void Steps::check(const Outcome& outcome, const std::string& activity) const {
  if (!outcome.failure.empty()) {
    fail("{} failed: the compiler {}\n{}", activity, outcome.failure, outcome.output);
  }
  if (!outcome.output.empty()) (plan_.request.verbose ? warn : log)(outcome.output);
}

Notes Steps::record(Words files, const Language& language, const Anchors& anchors) const {
  Notes notes = plan_.inputs->record(
      {std::move(files), anchors, language.flags.search_path(), traits_.system_directories});
  notes.insert(language.versions.begin(), language.versions.end());
  return notes;
}

bool Steps::can_precompile() const {
  return (traits_.gcc || traits_.clang) && !plan_.cxx->flags.forces_include();
}

Notes Steps::precompile(const Words& headers, const Draft& draft) const {
  Words words = command_for(*plan_.cxx, as_it_is);
  std::string prefix;
  for (const std::string& header : headers) {
    prefix += text("#include <{}>\n", header);
    // clang wants every source of a precompiled header to stay in place, and the draft moves.
    if (traits_.clang) append(words, {"-include", header});
  }
  write_file(draft.files() / kPrefix, prefix);
  if (traits_.clang)
    append(words, {"-Xclang", "-fno-pch-timestamp", "-fpch-instantiate-templates"});
  append(words, {"-x", "c++-header", traits_.clang ? "/dev/null" : draft.files() / kPrefix});
  append(words, output_flags(draft.files() / kPrecompiled, draft.scratch()));
  const Outcome outcome = execute(std::move(words), draft.scratch());
  check(outcome, "precompiling " + join(headers, ", "));
  Words files = files_read(draft, outcome, false);
  drop_below(draft.files(), files);
  drop_below("/dev", files);
  return record(std::move(files), *plan_.cxx, plan_.cxx->flags.anchors());
}

Words Steps::compile_cxx(const Unit& unit, const Words& extra, const Draft& draft) const {
  Words words = command_for(*unit.language, as_it_is);
  append(words, macro_flags(plan_.request.host));
  append(words, extra);
  // Otherwise the way from an -isystem directory to a header is lost from the list.
  if (traits_.gcc) words.emplace_back("-fno-canonical-system-headers");
  append(words, {"-c", unit.source});
  append(words, output_flags(draft.files() / kObject, draft.scratch()));
  const Outcome outcome = execute(std::move(words), draft.scratch());
  check(outcome, "compiling " + unit.source.string());
  require_output(draft.files() / kObject, outcome);
  return files_read(draft, outcome, false);
}

Words Steps::compile_cuda(const Unit& unit, const Draft& draft) const {
  PlainPaths paths;
  Words words =
      command_for(*unit.language, [&](const fs::path& path) { return paths.spell(path); });
  append(words, macro_flags(plan_.request.host));
  for (const std::string& word : words) {
    if (word.find_first_of("$`") != std::string::npos) {
      fail("nvcc would let a shell expand '{}'; put that text in a header instead", word);
    }
  }
  const fs::path scratch = paths.spell(draft.scratch());
  // nvcc also pastes the real path of its source, so an odd one is reached by an #include.
  std::optional<Draft> elsewhere;
  fs::path source = unit.source;
  if (!PlainPaths::is_plain(source.native()) || !PlainPaths::is_plain(resolved(source).native())) {
    if (!PlainPaths::is_plain(resolved(draft.scratch()).native())) {
      elsewhere.emplace(Store(overflow_root()).draft());
    }
    source = including(paths.spell(source), (elsewhere ? *elsewhere : draft).scratch());
  }
  append(words, {"-c", source});
  append(words, output_flags(fs::path(paths.spell(draft.files())) / kObject, scratch));
  Outcome outcome = execute(std::move(words), scratch);
  outcome.output = paths.restore(outcome.output);
  check(outcome, "compiling " + unit.source.string());
  require_output(draft.files() / kObject, outcome);
  Words files = files_read(draft, outcome, true);
  for (std::string& file : files) file = paths.restore(file);
  // Its list cuts a file's name short at a quote.
  const std::string& name = unit.source.native();
  std::erase_if(files, [&](const std::string& file) {
    return file == source.native() || (name.starts_with(trimmed(file)) && !is_present(file));
  });
  return files;
}

Notes Steps::compile(const Unit& unit, const Entry* precompiled, const Draft& draft) const {
  Words files;
  if (precompiled == nullptr) {
    files = unit.language->cuda ? compile_cuda(unit, draft) : compile_cxx(unit, {}, draft);
  } else {
    const fs::path directory = precompiled->files();
    const Words extra = traits_.clang ? Words{"-include-pch", directory / kPrecompiled}
                                      : Words{"-include", directory / kPrefix, "-Winvalid-pch",
                                              "-Wno-error=invalid-pch"};
    try {
      files = compile_cxx(unit, extra, draft);
    } catch (const Error& error) {
      if (!blames_precompiled_header(error.what())) throw;
      warn(text("compiling without the precompiled header, which was refused: {}", error.what()));
      return compile(unit, nullptr, draft);
    }
    drop_below(directory, files);
    drop_below("/dev", files);
  }
  files.push_back(unit.source);
  Notes notes = record(std::move(files), *unit.language, unit.anchors);
  if (precompiled != nullptr) merge_inputs(precompiled->manifest.notes, "", "", notes);
  notes[kOwnerNote] = plan_.request.name;
  return notes;
}

Notes Steps::link(const std::vector<Entry>& objects, const Draft& draft) const {
  const BuildRequest& request = plan_.request;
  const fs::path library = library_file(draft.files(), request.name);
  Words words = plan_.cxx->compiler.require();
  append(words, {"-shared", "-o", library});
  Notes notes = plan_.cxx->versions;
  std::vector<CompileCommand> commands;
  for (size_t i = 0; i < objects.size(); ++i) {
    words.push_back(objects[i].files() / kObject);
    merge_inputs(objects[i].manifest.notes, Plan::kSourceAnchor, Plan::numbered_anchor(i), notes);
    const Unit& unit = plan_.units[i];
    if (unit.language->compiler.command.empty()) continue;
    commands.push_back({unit.source, command_for(*unit.language, as_it_is)});
    append(commands.back().words, macro_flags(request.host));
    append(commands.back().words, {"-c", unit.source});
  }
  append(words, request.ldflags);
  for (const fs::path& directory : request.host.library_directories) {
    append(words, {"-L", directory});
  }
  words.emplace_back("-Wl,--as-needed");
  for (const std::string& name : request.host.libraries) words.push_back("-l" + name);
  if (plan_.uses_cuda) {
    // Static, as nvcc itself links it, so the library loads where there is no toolkit.
    if (const auto directory = cuda_runtime_directory()) {
      append(words, {"-L", *directory, "-L", *directory / "stubs", "-lcudart_static", "-ldl",
                     "-lrt", "-lpthread"});
    }
  }
  const Outcome outcome = execute(std::move(words), draft.scratch());
  check(outcome, "linking " + request.name);
  require_output(library, outcome);
  write_file(draft.files() / "compile_commands.json", compile_commands_json(commands));
  return notes;
}

}  // namespace bitkiln::jit
