#include "system.hpp"

#include <atomic>
#include <cerrno>
#include <cstring>
#include <dlfcn.h>
#include <map>
#include <mutex>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <utility>

namespace {

std::atomic<bool> armed = false, hooked = false;
std::mutex fault_lock;
const char *target = "";
uint64_t to_skip = 0, to_fail = 0, failed = 0;
// Never destroyed, since the library may call at exit.
auto &hooks = *new std::map<std::string, os::Hook>;
auto &files = *new std::map<std::string, std::function<std::string()>>;

bool is_the_library(void *caller) {
  Dl_info from;
  return dladdr(caller, &from) && std::strstr(from.dli_fname, "libpinned");
}

std::optional<long> answer(const char *call, void *caller, long *arguments) {
  if (!hooked || !hooks.count(call) || !is_the_library(caller)) return {};
  return hooks.at(call)(arguments);
}

bool strikes(const char *call, void *caller) {
  if (!armed || !is_the_library(caller)) return false;
  const std::lock_guard<std::mutex> lock(fault_lock);
  if ((*target && std::strcmp(target, call) != 0) || to_fail == 0) return false;
  if (to_skip > 0) return to_skip--, false;
  to_fail--, failed++;
  errno = EAGAIN;
  return true;
}

// A sanitizer's runtime is in this program too, so our definitions displace its own, and have to lead to them.
// Its mlock would lock nothing.
template <class Function> Function next(const char *call, const char *interceptor) {
  void *found = std::strcmp(call, "mlock") == 0 ? nullptr : dlsym(RTLD_DEFAULT, interceptor);
  return reinterpret_cast<Function>(found ? found : dlsym(RTLD_NEXT, call));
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

void os::on(const char *call, Hook hook) {
  hooks[call] = hook;
  hooked = true;
}

void os::pretend_file(const std::string &path, const std::string &contents) {
  pretend_changing_file(path, [=] { return contents; });
}

void os::pretend_changing_file(const std::string &path, std::function<std::string()> contents) {
  files[path] = contents;
  on("open64", [](long *arguments) -> std::optional<long> {
    const auto found = files.find(reinterpret_cast<char *>(arguments[0]));
    if (found == files.end()) return {};
    const std::string text = found->second();
    const int fd = memfd_create("pretended", 0);
    return fd < 0 || pwrite(fd, text.data(), text.size(), 0) < 0 ? -1 : fd;
  });
}

// None takes more than six arguments, each of which fits a register.
#define INTERPOSE(call, failure)                                                                                       \
  extern "C" long interposed_##call(long, long, long, long, long, long) __asm__(#call);                                \
  long interposed_##call(long a, long b, long c, long d, long e, long f) {                                             \
    long with[] = {a, b, c, d, e, f};                                                                                  \
    if (strikes(#call, __builtin_return_address(0))) return failure;                                                   \
    if (const auto given = answer(#call, __builtin_return_address(0), with)) return *given;                            \
    static std::atomic<decltype(&interposed_##call)> real;                                                             \
    if (!real) real = next<decltype(&interposed_##call)>(#call, "__interceptor_" #call);                               \
    return real.load()(with[0], with[1], with[2], with[3], with[4], with[5]);                                          \
  }

INTERPOSE(mmap, -1)
INTERPOSE(munmap, -1)
INTERPOSE(mprotect, -1)
INTERPOSE(madvise, -1)
INTERPOSE(mlock, -1)
INTERPOSE(mincore, -1)
INTERPOSE(memfd_create, -1)
INTERPOSE(ftruncate64, -1)
INTERPOSE(open64, -1)
INTERPOSE(pread, -1)
INTERPOSE(preadv2, -1)
INTERPOSE(pwrite, -1)
INTERPOSE(fallocate, -1)
INTERPOSE(fdatasync, -1)
INTERPOSE(process_vm_readv, -1)
INTERPOSE(posix_fadvise, EINVAL)
INTERPOSE(uname, -1)
INTERPOSE(pthread_create, EAGAIN)

// It can be watched, but it is no call to fail: how often it is made is a matter of chance.
extern "C" int sched_yield() noexcept {
  if (const auto given = answer("sched_yield", __builtin_return_address(0), nullptr)) return *given;
  return syscall(SYS_sched_yield);
}

// A sanitizer's munlock would unlock nothing.
extern "C" int munlock(const void *start, size_t size) noexcept { return syscall(SYS_munlock, start, size); }

extern "C" long interposed_syscall(long, long, long, long, long, long, long) __asm__("syscall");
long interposed_syscall(long number, long a, long b, long c, long d, long e, long f) {
  long with[] = {a, b, c, d, e, f};
  const std::pair<long, const char *> named[] = {{SYS_membarrier, "membarrier"},
                                                 {SYS_get_mempolicy, "get_mempolicy"},
                                                 {SYS_mbind, "mbind"},
                                                 {SYS_statx, "statx"},
                                                 {SYS_getcpu, "getcpu"}};
  for (auto [known, call] : named) {
    if (number != known) continue;
    if (strikes(call, __builtin_return_address(0))) return -1;
    if (const auto given = answer(call, __builtin_return_address(0), with)) return *given;
  }
  static std::atomic<decltype(&interposed_syscall)> real;
  if (!real) real = reinterpret_cast<decltype(&interposed_syscall)>(dlsym(RTLD_NEXT, "syscall"));
  return real.load()(number, a, b, c, d, e, f);
}
