#include "instructions.hpp"
#include "test.hpp"

#include <csignal>
#include <dlfcn.h>
#include <ucontext.h>

#ifdef __x86_64__
namespace {

// While it is set, the processor raises SIGTRAP after each instruction.
constexpr greg_t trap_flag = 0x100;
std::atomic<uint64_t> steps_left;

void step(int, siginfo_t *, void *context) {
  greg_t &flags = static_cast<ucontext_t *>(context)->uc_mcontext.gregs[REG_EFL];
  flags = steps_left > 0 && --steps_left > 0 ? flags | trap_flag : flags & ~trap_flag;
}

} // namespace

uint64_t count_instructions(const std::function<void()> &work, uint64_t limit) {
  if (dlsym(RTLD_DEFAULT, "__tsan_init") || dlsym(RTLD_DEFAULT, "__asan_init")) skip("a sanitizer adds instructions");
  struct sigaction action = {};
  action.sa_sigaction = step, action.sa_flags = SA_SIGINFO;
  CHECK_EQ(sigaction(SIGTRAP, &action, nullptr), 0);
  steps_left = limit;
  raise(SIGTRAP);
  work();
  const uint64_t count = limit - steps_left.exchange(0);
  if (count < 10) skip("the processor's trap flag has no effect here");
  return count;
}
#else
uint64_t count_instructions(const std::function<void()> &, uint64_t) { skip("only x86-64 can single-step itself"); }
#endif
