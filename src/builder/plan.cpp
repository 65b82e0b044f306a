#include "builder/plan.hpp"

#include <algorithm>
#include <map>

#include "builder/default_flags.hpp"
#include "builder/words.hpp"

namespace bitkiln::jit {
namespace {

constexpr const char* kCompiler = "the C++ compiler";
constexpr const char* kNvcc = "nvcc";
constexpr size_t kMaxNameLength = 200;

// Changes when this code would make something else of the same request.
constexpr const char* kBuilderRevision = "2";

void validate(const BuildRequest& request) {
  if (request.name.empty() || request.name.size() > kMaxNameLength ||
      request.name.find('/') != std::string::npos) {
    fail("'{}' cannot name a library: it needs 1 to {} bytes and no '/'", request.name,
         kMaxNameLength);
  }
  if (request.sources.empty()) fail("{} has no sources", request.name);
}

// The user's flags, a standard if they name none, and then the header directories.
Words complete(Words flags, const BuildRequest& request, const std::vector<fs::path>& libraries) {
  if (!any_starts_with(with_response_files(flags), {"-std", "--std"})) {
    flags.push_back("-std=" + request.host.standard);
  }
  for (const fs::path& directory : request.include_paths) append(flags, {"-I", directory});
  for (const fs::path& directory : libraries) {
    // Naming the system's own directory again would break its #include_next.
    if (directory != "/usr/include") append(flags, {"-isystem", directory});
  }
  return flags;
}

Words cuda_flags(const BuildRequest& request) {
  Words flags = {"-Xcompiler", "-fPIC"};
  append(flags, request.cuda_cflags);
  if (!any_starts_with(flags, {"-gencode", "--generate-code", "-arch", "--gpu-architecture"})) {
    append(flags, cuda_arch_flags(request.gpus));
  }
  return flags;
}

Notes context_of(const BuildRequest& request) {
  Notes context = request.host.versions;
  context.emplace("the builder", kBuilderRevision);
  context["the platform"] = platform();
  for (const char* variable :
       {"CPATH", "CPLUS_INCLUDE_PATH", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"}) {
    const std::string value = environment(variable);
    if (!value.empty()) context[variable] = join(with_response_files(split_quoted(value)));
  }
  return context;
}

std::string digest_notes(const Notes& notes) {
  std::vector<std::string_view> fields;
  for (const auto& [name, value] : notes) fields.insert(fields.end(), {name, value});
  return digest_fields(fields);
}

}  // namespace

Plan::Plan(const BuildRequest& request)
    : request(request),
      store(request.cache_root.value_or(default_cache_root())),
      context(context_of(request)) {
  validate(request);
  const Host& host = request.host;
  const bool has_cuda_source =
      std::any_of(request.sources.begin(), request.sources.end(), is_cuda_source);
  uses_cuda = has_cuda_source || host.needs_cuda;

  std::vector<HeaderSet> sets = host.headers;
  std::vector<fs::path> libraries;
  for (const HeaderSet& set : sets) {
    libraries.insert(libraries.end(), set.directories.begin(), set.directories.end());
  }
  if (uses_cuda) {
    for (HeaderSet& set : cuda_header_sets(host)) sets.push_back(std::move(set));
    // torch's own CUDA headers include these.
    for (fs::path& directory :
         cuda_header_directories(host, {"cublas_v2.h", "cusparse.h", "cusolverDn.h"})) {
      libraries.push_back(std::move(directory));
    }
  }

  const Compiler compiler = find_host_compiler();
  const Compiler nvcc = has_cuda_source ? find_nvcc() : Compiler();
  Notes identities = {{kCompiler, compiler.identity}, {kNvcc, nvcc.identity}};
  std::erase_if(identities, [](const auto& identity) { return identity.second.empty(); });
  inputs.emplace(std::move(sets), std::move(identities));

  Notes versions = {{text("version {}", kCompiler), compiler.identity}};
  Words flags = {"-fPIC"};
  append(flags, request.cflags);
  cxx = {compiler, Flags("cxx", complete(flags, request, libraries), inputs->header_sets()),
         versions};
  if (has_cuda_source) {
    versions[text("version {}", kNvcc)] = nvcc.identity;
    flags = complete(cuda_flags(request), request, libraries);
    cuda = {nvcc, Flags("cuda", flags, inputs->header_sets()), versions, true};
  }

  recipe = context;
  std::map<fs::path, fs::path> directories;  // resolving one takes a system call for each part
  for (const fs::path& given : request.sources) {
    const auto [directory, is_new] = directories.try_emplace(given.parent_path());
    if (is_new) directory->second = resolved(directory->first);
    const fs::path source = directory->second / given.filename();
    const auto is_same = [&](const Unit& unit) { return unit.source == source; };
    if (std::any_of(units.begin(), units.end(), is_same)) continue;
    const std::string contents = inputs->contents(source);
    if (contents == Inputs::kMissing) fail("the source {} cannot be read", given.string());
    const Language& language = is_cuda_source(source) ? *cuda : *cxx;
    const std::string name = source.filename();
    Words fields = {name, contents};
    append(fields, host.macros);
    Unit unit{source, &language, key_for("object", request.name + ": " + name, language, fields),
              language.flags.anchors()};
    anchors.insert(unit.anchors.begin(), unit.anchors.end());
    unit.anchors[kSourceAnchor] = anchors[numbered_anchor(units.size())] = source.parent_path();
    recipe[text("source {}, {},", units.size() + 1, name)] = contents;
    recipe[language.cuda ? "the CUDA flags" : "the C++ flags"] = language.flags.fingerprint();
    units.push_back(std::move(unit));
  }
  recipe["the name"] = request.name;
  recipe["the macros"] = join(host.macros);
  recipe["the link flags"] = link_fingerprint(request.ldflags);
  recipe["the libraries"] = join(host.libraries) + (uses_cuda ? " cudart" : "");
  key = {"library", digest_notes(recipe), request.name};
}

Key Plan::key_for(std::string kind, std::string label, const Language& language,
                  const Words& fields) const {
  const std::string common = digest_notes(context);
  std::vector<std::string_view> parts = {kind, common, language.flags.fingerprint()};
  parts.insert(parts.end(), fields.begin(), fields.end());
  std::string digest = digest_fields(parts);
  return {std::move(kind), std::move(digest), std::move(label)};
}

std::optional<Entry> Plan::find(const Key& wanted, const Anchors& places) {
  return store.find(wanted,
                    [&](const Notes& notes) { return !inputs->first_change(notes, places); });
}

}  // namespace bitkiln::jit
