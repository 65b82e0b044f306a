#include "builder/includes.hpp"

#include "support/cache_fixture.hpp"

namespace bitkiln::jit {
namespace {

class Includes : public WithCache {
 protected:
  fs::path file(const std::string& name, const std::string& content) {
    write_file(directory() / name, content);
    return directory() / name;
  }

  Words precompilable(const std::string& source) {
    return precompilable_headers(file("a.cpp", source), {directory()});
  }
};

TEST_F(Includes, AreFoundInEverySpellingButNotInComments) {
  Words names;
  for (const Include& include : named_headers("\xEF\xBB\xBF#include\"a.h\"\r\n"
                                              "  #  include /* why */ <b.h>\n"
                                              "// #include <no.h>\n"
                                              "/*\n#include <no.h>\n*/\n"
                                              "const char* s = \"/*\";\n"
                                              "#if __has_include( <c.h>) \\\n"
                                              "  && __has_include(\"d.h\")\n")) {
    names.push_back(include.name);
  }
  EXPECT_EQ(names, (Words{"a.h", "b.h", "c.h", "d.h"}));
}

TEST_F(Includes, OnlyALeadingRunOfLibraryHeadersIsPrecompiled) {
  EXPECT_EQ(precompilable("// ops\n#include <vector>\n#include <ATen/ATen.h>\n#include <map>\n"),
            (Words{"vector", "ATen/ATen.h"}));
  EXPECT_EQ(precompilable("#define TORCH_ASSERT_NO_OPERATORS\n#include <ATen/ATen.h>\n"), Words{});
  EXPECT_EQ(precompilable("#include <torch/csrc/stable/library.h>\n"), Words{});

  file("all.h", "#ifndef ALL_H\n#define ALL_H\n#include <ATen/ATen.h>\n#endif\n");
  file("config.h", "#pragma once\n#include <c10/util/Half.h>\n#define FAST 1\n");
  EXPECT_EQ(precompilable("#include \"all.h\"\n#include <config.h>\n#include <torch/all.h>\n"),
            (Words{"ATen/ATen.h", "c10/util/Half.h"}));
}

TEST_F(Includes, HeadersOutsideTheStableAbiAreFoundThroughCycles) {
  file("b.h", "#include \"c.h\"\n#include <torch/headeronly/core/ScalarType.h>\n");
  file("c.h", "#include \"b.h\"\n#include <c10/core/Device.h>\n");
  EXPECT_EQ(unstable_torch_headers(file("a.cpp", "#include <torch/all.h>\n#include \"b.h\""), {}),
            (Words{"c10/core/Device.h", "torch/all.h"}));
}

TEST(Dependencies, AreUnescaped) {
  EXPECT_EQ(parse_dependencies("unit: /a\\ b/c.h \\\n /d$$e\\#.h /f:g.h\n/f:g.h:\n", true),
            (Words{"/a b/c.h", "/d$e#.h", "/f:g.h"}));
  EXPECT_EQ(parse_dependencies("unit : /d$$e.h\n", false), Words{"/d$$e.h"});
  EXPECT_EQ(parse_dependencies("", true), Words{});
}

}  // namespace
}  // namespace bitkiln::jit
