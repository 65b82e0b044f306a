# Writes OUTPUT, a C++ file that defines kernel_headers() with the text of each of FILES, which are
# relative to ROOT and separated by commas.
string(REPLACE "," ";" files "${FILES}")
set(entries "")
foreach(name IN LISTS files)
  file(READ ${ROOT}/${name} content)
  string(APPEND entries "    {\"${name}\", R\"embedded(${content})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"cuda/kernel_source.hpp\"

std::span<const bitkiln::jit::SourceFile> bitkiln::cuda::kernel_headers() {
  static constexpr jit::SourceFile kFiles[] = {
${entries}  };
  return kFiles;
}
")
