# Writes OUTPUT, a C++ file that defines FUNCTION. That returns the text of each of FILES, which are
# separated by commas, under its path from ROOT.
string(REPLACE "," ";" files "${FILES}")
set(entries "")
foreach(path IN LISTS files)
  file(READ ${path} content)
  file(RELATIVE_PATH name ${ROOT} ${path})
  string(APPEND entries "    {\"${name}\"sv, R\"embedded(${content})embedded\"sv},\n")
endforeach()
file(WRITE ${OUTPUT} "#include <span>

#include \"jit/source_file.hpp\"

namespace bitkiln::cuda {

std::span<const jit::SourceFile> ${FUNCTION}() {
  using namespace std::string_view_literals;  // which spare the compiler counting characters
  static constexpr jit::SourceFile kFiles[] = {
${entries}  };
  return kFiles;
}

}  // namespace bitkiln::cuda
")
