// Checks that every CUDA call that works on cudaHostAlloc's memory works on ours, with the same result.
//
//   conformance [--report] [KIND...]
//
// It prints the failures of each kind of memory that is named, or of all. --report adds the counts, the quirks of
// mapped memory, and the calls that cudaHostAlloc's memory refuses.
#include "comparison.hpp"
#include "quirks.hpp"

#include <stdexcept>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

namespace {

constexpr int skipped = 77;
constexpr unsigned seconds_per_call = 60;

// Shared with the child that makes the calls, so that another can go on after a fault, a crash or a hang.
struct Progress {
  size_t call;
  const Span *span;
  size_t cases, differing_calls, failing_calls;
};

Calls all_calls() {
  Calls calls;
  for (const auto add : {add_queries, add_copies, add_arrays, add_memsets, add_stream_operations, add_kernels,
                         add_graphs, add_textures, add_hints})
    add(calls);
  return calls;
}

// Compares one call on every span. Spans with the same finding share a line.
void check_call(Comparison &comparison, const MemoryKind &kind, const Call &call, bool report, Progress &progress) {
  const Quirk *quirk = kind.has_quirks ? quirk_of(call.name) : nullptr;
  std::map<std::string, std::string> spans_by_finding;
  bool differs = false, fails = false;
  for (const Span &span : spans) {
    if (span.size < call.min_size || span.size > call.max_size) continue;
    progress.span = &span;
    progress.cases++;
    const auto [verdict, detail] = comparison.compare(call, span);
    const bool is_failure = verdict == Verdict::invalid || (verdict == Verdict::different && !quirk);
    differs |= verdict == Verdict::different;
    fails |= is_failure;
    if (verdict == Verdict::same || !(is_failure || report)) continue;
    const std::string label = is_failure                      ? "FAILED"
                              : verdict == Verdict::different ? std::string("quirk (") + quirk->name + ")"
                                                              : "unsupported";
    std::string &names = spans_by_finding[label + ": " + call.name + ": " + detail];
    names += (names.empty() ? "" : "; ") + std::string(span.name);
  }
  for (const auto &[finding, names] : spans_by_finding)
    std::printf("%s: %s [%s]\n", kind.name, finding.c_str(), names.c_str());
  progress.differing_calls += differs;
  progress.failing_calls += fails;
}

// The body of a child. It returns the exit status.
int check_calls(const MemoryKind &kind, const Calls &calls, bool report, Progress &progress) {
  int version = 0;
  if (cu::Init(0) != 0 || cu::symbol("sim_count") || cu::DriverGetVersion(&version) != 0 || version < 13000)
    return skipped;
  try {
    Comparison comparison(kind);
    for (; progress.call < calls.size(); progress.call++) {
      alarm(seconds_per_call);
      check_call(comparison, kind, calls[progress.call], report, progress);
    }
    return 0;
  } catch (const Refusal &refusal) {
    std::printf("%s: %s failed with CUDA error %d\n", kind.name, refusal.function, refusal.code);
  } catch (const std::runtime_error &error) {
    std::printf("%s: %s\n", kind.name, error.what());
  }
  return 1;
}

// Returns the exit status. This process never starts CUDA, so its children can.
int check_kind(const MemoryKind &kind, const Calls &calls, bool report) {
  void *shared = mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw std::bad_alloc();
  Progress &progress = *new (shared) Progress{};
  while (progress.call < calls.size()) {
    progress.span = nullptr;
    const pid_t child = fork();
    if (child == 0) std::_Exit(check_calls(kind, calls, report, progress));
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) != child) throw std::runtime_error("cannot run a child process");
    if (status == 0) break;
    if (WIFEXITED(status) && WEXITSTATUS(status) == skipped) return skipped;
    if (!progress.span) {
      std::printf("%s: FAILED: the set-up ended with wait status %d\n", kind.name, status);
      return 1;
    }
    std::printf("%s: FAILED: %s: the process ended with wait status %d [%s]\n", kind.name,
                calls[progress.call].name.c_str(), status, progress.span->name);
    progress.differing_calls++;
    progress.failing_calls++;
    progress.call++;
  }
  if (report)
    std::printf("%s: %zu calls compared in %zu cases; %zu differ, and %zu fail\n", kind.name, calls.size(),
                progress.cases, progress.differing_calls, progress.failing_calls);
  return progress.failing_calls != 0;
}

} // namespace

int main(int count, char **arguments) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (count == 2 && arguments[1] == std::string("--list")) {
    for (const MemoryKind &kind : memory_kinds) std::puts(kind.name);
    return 0;
  }
  const bool report = count > 1 && arguments[1] == std::string("--report");
  std::vector<MemoryKind> kinds;
  for (int i = 1 + report; i < count; i++) {
    const auto is_named = [&](const MemoryKind &kind) { return kind.name == std::string(arguments[i]); };
    const auto kind = std::find_if(memory_kinds.begin(), memory_kinds.end(), is_named);
    if (kind == memory_kinds.end()) {
      std::fprintf(stderr, "usage: %s --list | [--report] [KIND...]\n", arguments[0]);
      return 2;
    }
    kinds.push_back(*kind);
  }

  const Calls calls = all_calls();
  int status = 0;
  for (const MemoryKind &kind : kinds.empty() ? memory_kinds : kinds) {
    status = std::max(status, check_kind(kind, calls, report));
    if (status == skipped) {
      std::puts("skipped: there is no GPU with a driver for CUDA 13");
      break;
    }
  }
  return status;
}
