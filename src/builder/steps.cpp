#include "builder/steps.hpp"

#include <algorithm>
#include <set>

#include "builder/compile_commands.hpp"
#include "builder/includes.hpp"
#include "builder/linker_inputs.hpp"
#include "builder/plain_paths.hpp"
#include "builder/words.hpp"

namespace bitkiln::jit {
namespace {

constexpr const char* kObject = "unit.o";
constexpr const char* kDependencies = "unit.d";
constexpr const char* kEmbedded = "embedded.d";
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
    : plan_(plan),
      progress_(progress),
      traits_(probe(plan.cxx->compiler, progress)),
      cxx_search_path_(plan.cxx->flags.search_path()) {
  if (!plan.cxx->flags.has_hidden_flags() && environment("CPATH").empty() &&
      environment("CPLUS_INCLUDE_PATH").empty()) {
    return;
  }
  for (const fs::path& directory : header_search_path(command_for(*plan.cxx, as_it_is), progress)) {
    if (std::ranges::count(traits_.system_directories, directory) == 0 &&
        std::ranges::count(cxx_search_path_, directory) == 0 &&
        header_set_of(resolved(directory), plan.inputs->header_sets()) == nullptr) {
      cxx_search_path_.push_back(directory);
    }
  }
}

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

Reading Steps::reading_of(Words files, const Language& language, const Anchors& anchors) const {
  return {std::move(files), anchors,
          language.cuda ? language.flags.search_path() : cxx_search_path_,
          traits_.system_directories};
}

Notes Steps::record(const Reading& reading, const Language& language) const {
  Notes notes = plan_.inputs->record(reading);
  notes.insert(language.versions.begin(), language.versions.end());
  for (const std::string& program : traits_.programs) {
    notes["program " + program] = digest_program(program).value_or("");
  }
  return notes;
}

bool Steps::can_precompile() const {
  return (traits_.gcc || traits_.clang) && !plan_.cxx->flags.forces_include() &&
         !plan_.cxx->flags.has_hidden_flags();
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
  return record(reading_of(std::move(files), *plan_.cxx, plan_.cxx->flags.anchors()), *plan_.cxx);
}

Words Steps::compile_cxx(const Unit& unit, const Words& extra, const fs::path& directory,
                         const Draft& draft) const {
  Words words = command_for(*unit.language, as_it_is);
  append(words, macro_flags(plan_.request.host));
  append(words, extra);
  // Otherwise the way from an -isystem directory to a header is lost from the list.
  if (traits_.gcc) words.emplace_back("-fno-canonical-system-headers");
  append(words, {"-c", unit.source});
  append(words, output_flags(directory / kObject, draft.scratch()));
  const Outcome outcome = execute(std::move(words), draft.scratch());
  check(outcome, "compiling " + unit.source.string());
  require_output(directory / kObject, outcome);
  return files_read(draft, outcome, false);
}

Words Steps::compile_cuda(const Unit& unit, const Words& extra, const fs::path& directory,
                          const Draft& draft) const {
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
  for (const std::string& flag : extra) {
    // The only path in these flags is one in the scratch directory.
    const size_t path = std::min(flag.find('/'), flag.size());
    const fs::path file = flag.substr(path);
    append(words,
           {"-Xcompiler",
            file.empty() ? flag : flag.substr(0, path) + (scratch / file.filename()).string()});
  }
  append(words, {"-c", source});
  append(words, output_flags(fs::path(paths.spell(directory)) / kObject, scratch));
  Outcome outcome = execute(std::move(words), scratch);
  outcome.output = paths.restore(outcome.output);
  check(outcome, "compiling " + unit.source.string());
  require_output(directory / kObject, outcome);
  Words files = files_read(draft, outcome, true);
  for (std::string& file : files) file = paths.restore(file);
  // Its list cuts a file's name short at a quote.
  const std::string& name = unit.source.native();
  std::erase_if(files, [&](const std::string& file) {
    return file == source.native() || (name.starts_with(trimmed(file)) && !is_present(file));
  });
  return files;
}

bool Steps::may_embed_files(const Unit& unit, const Words& files) const {
  const auto embeds = [&](const std::string& file) {
    return header_set_of(file, plan_.inputs->header_sets()) == nullptr &&
           mentions_embedding(read_file(file).value_or(""));
  };
  return mentions_embedding(unit.language->flags.fingerprint()) ||
         std::ranges::any_of(files, embeds);
}

// Only GNU as lists the files of .incbin and .include. It does not run under clang or -flto, and
// asking it defeats ccache, so this is a compile of its own, whose object is thrown away.
Words Steps::embedded_files(const Unit& unit, const Draft& draft) const {
  const fs::path list = draft.scratch() / kEmbedded;
  Words extra = {"-fno-lto", "-g0", "-w", "-Xassembler", "--MD=" + list.string()};
  if (traits_.clang) extra.emplace_back("-fno-integrated-as");
  unit.language->cuda ? compile_cuda(unit, extra, draft.scratch(), draft)
                      : compile_cxx(unit, extra, draft.scratch(), draft);
  const std::optional<std::string> rule = read_file(list);
  if (!rule) fail("the assembler did not list the files that {} embeds", unit.source.string());
  // The rule's target is the object, whose path may have colons of its own.
  const size_t colon = std::min(rule->find(".o:"), rule->size());
  Words files = parse_dependencies(std::string_view(*rule).substr(colon), true);
  // It also has the name of the source, and the compiler's temporary files.
  drop_below(draft.scratch(), files);
  std::erase_if(files, [&](const std::string& file) {
    return !is_present(file) || file == unit.source.filename().native();
  });
  return files;
}

Notes Steps::compile(const Unit& unit, const Entry* precompiled, const Draft& draft) const {
  Words files;
  if (precompiled == nullptr) {
    files = unit.language->cuda ? compile_cuda(unit, {}, draft.files(), draft)
                                : compile_cxx(unit, {}, draft.files(), draft);
  } else {
    const fs::path directory = precompiled->files();
    const Words extra = traits_.clang ? Words{"-include-pch", directory / kPrecompiled}
                                      : Words{"-include", directory / kPrefix, "-Winvalid-pch",
                                              "-Wno-error=invalid-pch"};
    try {
      files = compile_cxx(unit, extra, draft.files(), draft);
    } catch (const Error& error) {
      if (!blames_precompiled_header(error.what())) throw;
      warn(text("compiling without the precompiled header, which was refused: {}", error.what()));
      return compile(unit, nullptr, draft);
    }
    drop_below(directory, files);
    drop_below("/dev", files);
  }
  files.push_back(unit.source);
  const Reading reading = reading_of(std::move(files), *unit.language, unit.anchors);
  Notes notes = record(reading, *unit.language);
  if (may_embed_files(unit, reading.files)) {
    for (const std::string& file : embedded_files(unit, draft)) {
      plan_.inputs->record_embedded(file, reading, notes);
    }
  }
  if (precompiled != nullptr) merge_inputs(precompiled->manifest.notes, "", "", notes);
  notes[kOwnerNote] = plan_.request.name;
  return notes;
}

// Returns the files that the linker read.
Words Steps::run_linker(Words words, const Draft& draft) const {
  const fs::path list = draft.scratch() / kDependencies;
  append(words, {"-Wl,--trace,--trace", "-Xlinker", "--dependency-file=" + list.string()});
  Outcome outcome = execute(words, draft.scratch());
  if (!outcome.failure.empty() && outcome.output.find("--dependency-file") != std::string::npos) {
    words.resize(words.size() - 2);  // binutils before 2.35 can only trace
    outcome = execute(words, draft.scratch());
  }
  Words files = take_traced_files(outcome.output);
  check(outcome, "linking " + plan_.request.name);
  require_output(library_file(draft.files(), plan_.request.name), outcome);
  append(files, listed_by_linker(read_file(list).value_or("")));
  // Link-time optimisation has temporary objects.
  drop_below(draft.scratch(), files);
  std::erase_if(files, [](const std::string& file) { return !is_present(file); });
  return files;
}

void Steps::record_linked(const Words& files, Notes& notes) const {
  const Words& ldflags = plan_.request.ldflags;
  const Words search_path = library_search_path(ldflags);
  for (const std::string& file : std::set(files.begin(), files.end())) {
    if (std::ranges::count(ldflags, file) > 0 && counts_by_contents_alone(file)) continue;
    // A shared library is found again at each load.
    if (!is_shared_library(file)) plan_.inputs->record_input(file, notes);
    if (fs::path(file).filename().native().starts_with("lib")) {
      record_absent_rivals(file, search_path, notes);
    }
  }
  for (const char* variable : {"LIBRARY_PATH", "LD_RUN_PATH"}) {
    notes[text("variable {}", variable)] = environment(variable);
  }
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
  Words files = run_linker(std::move(words), draft);
  for (const Entry& object : objects) drop_below(object.files(), files);
  record_linked(files, notes);
  write_file(draft.files() / "compile_commands.json", compile_commands_json(commands));
  return notes;
}

}  // namespace bitkiln::jit
