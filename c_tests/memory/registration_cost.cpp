// A call on one registration does the same work however many others there are. Work is counted, not timed: a tracer
// steps through the call's instructions, and the kernel reports the bytes that it read.
#include "support/gpu.hpp"

#include <csignal>
#include <fstream>
#include <map>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

namespace {

struct Work {
  uint64_t instructions, bytes_read;
};

constexpr int start_counting = SIGUSR1, stop_counting = SIGUSR2, cannot_trace = 77;
// Shared between the tracer and its child.
volatile uint64_t *steps;

// Runs `body` in a child in which work_of() can be called.
void traced(const std::function<void()> &body) {
#ifndef __x86_64__
  skip("stepping through a load-exclusive loop never ends");
#endif
  void *page = mmap(nullptr, sizeof *steps, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(page != MAP_FAILED);
  steps = static_cast<uint64_t *>(page);
  const pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    if (ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0) _exit(cannot_trace);
    body();
    _exit(0);
  }
  int status = 0;
  bool counting = false;
  while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
    long to_deliver = 0;
    switch (WSTOPSIG(status)) {
    case start_counting:
      counting = true, *steps = 0;
      break;
    case stop_counting:
      counting = false;
      break;
    case SIGTRAP:
      *steps = *steps + 1;
      break;
    default:
      to_deliver = WSTOPSIG(status);
    }
    CHECK(ptrace(counting ? PTRACE_SINGLESTEP : PTRACE_CONT, child, nullptr, to_deliver) == 0);
  }
  CHECK(WIFEXITED(status));
  if (WEXITSTATUS(status) == cannot_trace) skip("ptrace is not permitted");
  CHECK_EQ(WEXITSTATUS(status), 0);
}

// Returns 0 if the kernel keeps no such count.
uint64_t bytes_read_so_far() {
  std::string name;
  uint64_t bytes = 0;
  std::ifstream("/proc/thread-self/io") >> name >> bytes;
  return bytes;
}

Work work_of(const std::function<pinned_status_t()> &call) {
  const uint64_t read_before = bytes_read_so_far();
  raise(start_counting);
  const pinned_status_t status = call();
  raise(stop_counting);
  OK(status);
  CHECK_LE(100, *steps);
  return {*steps, bytes_read_so_far() - read_before};
}

// The work of each call on a registration of `size` bytes at `memory`. The first round fills what is cached.
std::map<std::string, Work> work_of_each_call(char *memory, size_t size, cu::Stream stream) {
  pinned_info_t info = PINNED_INIT(pinned_info_t);
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  const std::pair<const char *, std::function<pinned_status_t()>> calls[] = {
      {"register", [&] { return pinned_register(memory, size, 0); }},
      {"query", [&] { return pinned_query(memory + 1, &info); }},
      {"record_use", [&] { return pinned_record_use(memory + 1, stream); }},
      {"stats", [&] { return pinned_stats(&stats); }},
      {"unregister", [&] { return pinned_unregister(memory); }}};
  for (const auto &[name, call] : calls) OK(call());
  std::map<std::string, Work> work;
  for (const auto &[name, call] : calls) {
    // The simulated driver reads the whole list of mappings to register, which is not the library's work.
    if (is_simulated() && std::strstr(name, "register"))
      OK(call());
    else
      work[name] = work_of(call);
  }
  return work;
}

cu::Stream some_stream() {
  if (!has_cuda()) return nullptr;
  CHECK(cu::use_gpu());
  return Lane(KiB);
}

} // namespace

TEST(ten_times_the_registrations_leave_the_work_of_each_call_as_it_is, NO_GPU) {
  traced([] {
    // With a limit, the statistics do not measure the headroom, which would dwarf the rest of their work.
    OK(pinned_set_limit(GiB));
    const cu::Stream stream = some_stream();
    const size_t page = getpagesize(), few = 100, many = 10 * few;
    char *memory = map_untouched((2 * many + 1) * page);
    // The last page comes after all the others in the kernel's list of mappings.
    char *last = memory + 2 * many * page;
    size_t count = 0;
    const auto work_beside = [&](size_t others) {
      for (; count < others; count++) {
        // A guard page keeps each registration in a mapping of its own.
        CHECK(mprotect(memory + (2 * count + 1) * page, page, PROT_NONE) == 0);
        OK(pinned_register(memory + 2 * count * page, page, 0));
      }
      return work_of_each_call(last, page, stream);
    };
    const auto beside_few = work_beside(few);
    for (const auto &[call, work] : work_beside(many)) {
      in_case(call);
      // A search in a deeper tree takes a little longer.
      CHECK_LE(work.instructions, 2 * beside_few.at(call).instructions);
      CHECK_LE(work.bytes_read, 2 * beside_few.at(call).bytes_read);
    }
  });
}
