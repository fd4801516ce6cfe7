// Stands between the library and the C library, to fail its system calls on demand.
#include "gpu.hpp"

#include <cerrno>
#include <mutex>
#include <sys/syscall.h>
#include <utility>

namespace {

std::atomic<bool> armed = false;
std::mutex fault_lock;
const char *target = "";
uint64_t to_skip = 0, to_fail = 0, failed = 0;

bool strikes(const char *call, void *caller) {
  Dl_info from;
  if (!armed || !dladdr(caller, &from) || !std::strstr(from.dli_fname, "libpinned")) return false;
  const std::lock_guard<std::mutex> lock(fault_lock);
  if ((*target && std::strcmp(target, call) != 0) || to_fail == 0) return false;
  if (to_skip > 0) return to_skip--, false;
  to_fail--, failed++;
  errno = EAGAIN;
  return true;
}

} // namespace

void os::fail(const char *call, uint64_t count, uint64_t skip) {
  target = call, to_fail = count, to_skip = skip;
  armed = true;
}

uint64_t os::heal() {
  armed = false;
  return std::exchange(failed, 0);
}

// None takes more than six arguments, each of which fits a register.
#define INTERPOSE(call, failure)                                                                                       \
  extern "C" long interposed_##call(long, long, long, long, long, long) __asm__(#call);                                \
  long interposed_##call(long a, long b, long c, long d, long e, long f) {                                             \
    if (strikes(#call, __builtin_return_address(0))) return failure;                                                   \
    static std::atomic<decltype(&interposed_##call)> real;                                                             \
    if (!real) real = reinterpret_cast<decltype(&interposed_##call)>(dlsym(RTLD_NEXT, #call));                         \
    return real.load()(a, b, c, d, e, f);                                                                              \
  }

INTERPOSE(mmap, -1)
INTERPOSE(munmap, -1)
INTERPOSE(mprotect, -1)
INTERPOSE(madvise, -1)
INTERPOSE(mlock, -1)
INTERPOSE(mincore, -1)
INTERPOSE(open64, -1)
INTERPOSE(pthread_create, EAGAIN)

extern "C" long interposed_syscall(long, long, long, long, long, long, long) __asm__("syscall");
long interposed_syscall(long number, long a, long b, long c, long d, long e, long f) {
  const char *fault = number == SYS_membarrier ? "membarrier" : number == SYS_get_mempolicy ? "get_mempolicy" : nullptr;
  if (fault && strikes(fault, __builtin_return_address(0))) return -1;
  static std::atomic<decltype(&interposed_syscall)> real;
  if (!real) real = reinterpret_cast<decltype(&interposed_syscall)>(dlsym(RTLD_NEXT, "syscall"));
  return real.load()(number, a, b, c, d, e, f);
}
