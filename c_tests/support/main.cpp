// Runs one test on one machine: tests MACHINE NAME
// Or prints each test with its machines: tests --list
#include "test.hpp"

#include <map>

namespace {

std::string machine;
thread_local std::string current_case;

struct Test {
  const char *machines;
  void (*body)();
};

std::map<std::string, Test> &all_tests() {
  static std::map<std::string, Test> tests;
  return tests;
}

// Asks a new process, so that the test starts with the driver untouched.
bool has_real_gpu(const char *program) {
  return std::system(("'" + std::string(program) + "' --find-gpu").c_str()) == 0;
}

} // namespace

bool list_test(const char *name, const char *machines, void (*body)()) {
  if (!all_tests().emplace(name, Test{machines, body}).second)
    fail(__FILE__, __LINE__, std::string("two tests are called ") + name);
  return true;
}

void in_case(const std::string &description) { current_case = description; }

void fail(const char *file, int line, const std::string &what) {
  std::fprintf(stderr, "%s:%d: %s%s%s\n", file, line, what.c_str(), current_case.empty() ? "" : ", with ",
               current_case.c_str());
  std::_Exit(1);
}

void fail_comparison(const char *file, int line, const char *text, uint64_t left, uint64_t right) {
  fail(file, line, std::string(text) + " is false for " + std::to_string(left) + " and " + std::to_string(right));
}

void skip(const char *reason) {
  std::fprintf(stderr, "skipped: %s\n", reason);
  std::_Exit(77);
}

void expect_status(pinned_status_t got, pinned_status_t wanted, const char *words, const char *file, int line,
                   const char *call) {
  if (got == wanted && std::strstr(pinned_last_error(), words)) return;
  fail(file, line,
       std::string(call) + " gave " + pinned_status_name(got) + " (" + pinned_last_error() + "), not " +
           pinned_status_name(wanted) + " (" + words + ")");
}

bool machine_is(const char *name) { return machine == name; }
bool is_simulated() { return machine_is("sim") || machine_is("old"); }
bool has_cuda() { return is_simulated() || machine_is("gpu"); }

int main(int count, char **arguments) {
  if (count == 2 && std::string(arguments[1]) == "--find-gpu") return cu::Init(0) != 0 || cu::symbol("sim_count");
  if (count == 2 && std::string(arguments[1]) == "--list") {
    for (const auto &[name, test] : all_tests()) std::printf("%s %s\n", name.c_str(), test.machines);
    return 0;
  }
  if (count != 3 || !all_tests().count(arguments[2])) {
    std::fprintf(stderr, "usage: %s --list | gpu|sim|old|hollow|none TEST\n", arguments[0]);
    return 2;
  }
  machine = arguments[1];
  if (machine_is("gpu") && !has_real_gpu(arguments[0])) skip("there is no GPU");
  if (is_simulated()) CHECK(cu::symbol("sim_count"));
  all_tests()[arguments[2]].body();
}
