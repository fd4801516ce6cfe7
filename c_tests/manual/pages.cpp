// The manual shows the code that the tests compile.
#include "support/dump.hpp"

#include <sstream>

// Returns the C++ blocks of a page, with an empty line between each two.
static std::string code_of(const std::string &page) {
  std::istringstream lines(contents_of(SOURCE_ROOT "/docs/" + page + ".md"));
  std::string code;
  bool in_block = false;
  for (std::string line; std::getline(lines, line);) {
    if (line.rfind("```", 0) == 0) {
      in_block = line == "```cpp";
      if (in_block && !code.empty()) code += '\n';
    } else if (in_block) {
      code += line + '\n';
    }
  }
  return code;
}

TEST(the_manual_shows_the_code_that_is_tested, NONE) {
  for (const std::string page : {"allocating", "copies", "cpp", "kv-cache", "pools", "troubleshooting", "weights"}) {
    in_case("docs/" + page + ".md and c_tests/manual/" + page + ".inc");
    const std::string code = code_of(page);
    std::string tested = contents_of(SOURCE_ROOT "/c_tests/manual/" + page + ".inc");
    if (page == "cpp") tested += '\n' + contents_of(SOURCE_ROOT "/c_tests/manual/rmm.inc");
    CHECK(!code.empty() && code == tested);
  }
}
