// Declares tests and checks, and the few helpers that most tests use.
#pragma once

#include "driver.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <functional>
#include <pinned.h>
#include <random>
#include <string>
#include <thread>
#include <vector>

constexpr size_t KiB = 1 << 10, MiB = 1 << 20, GiB = 1 << 30;

// The machines that each second argument of TEST stands for.
constexpr char machines_ANY[] = "sim old none gpu", machines_CUDA[] = "sim old gpu", machines_MODERN[] = "sim gpu",
               machines_SIMS[] = "sim old", machines_NO_GPU[] = "sim old none", machines_GPU[] = "gpu",
               machines_SIM[] = "sim", machines_OLD[] = "old", machines_HOLLOW[] = "hollow", machines_NONE[] = "none";

#define TEST(name, machines)                                                                                           \
  static void name();                                                                                                  \
  [[maybe_unused]] static const bool name##_is_listed = list_test(#name, machines_##machines, name);                   \
  static void name()

#define CHECK(condition) ((condition) ? void() : fail(__FILE__, __LINE__, #condition))
#define CHECK_EQ(left, right) COMPARE(left, ==, right)
#define CHECK_LE(left, right) COMPARE(left, <=, right)
#define COMPARE(left, op, right)                                                                                       \
  do {                                                                                                                 \
    const uint64_t left_ = (uint64_t)(left), right_ = (uint64_t)(right);                                               \
    if (!(left_ op right_)) fail_comparison(__FILE__, __LINE__, #left " " #op " " #right, left_, right_);              \
  } while (false)

#define OK(call) expect_status(call, PINNED_OK, "", __FILE__, __LINE__, #call)
// The call fails with PINNED_ERR_<status>, and its message contains `words`.
#define REFUSED(call, status, words) expect_status(call, PINNED_ERR_##status, words, __FILE__, __LINE__, #call)

bool list_test(const char *name, const char *machines, void (*body)());
[[noreturn]] void fail(const char *file, int line, const std::string &what);
[[noreturn]] void fail_comparison(const char *file, int line, const char *text, uint64_t left, uint64_t right);
[[noreturn]] void skip(const char *reason);
void expect_status(pinned_status_t got, pinned_status_t wanted, const char *words, const char *file, int line,
                   const char *call);
// Says which round of a loop a later failure is in.
void in_case(const std::string &description);

// The machine: "gpu", "sim", "old" (a simulated CUDA 11 driver), "hollow" or "none".
bool machine_is(const char *name);
bool has_cuda();
bool is_simulated();
// What a pool of mixed sizes is made of here.
uint32_t default_backing();
// What pinned_alloc gives here.
uint32_t allocation_backing();
// Every backing that can be named here, AUTO first.
std::vector<uint32_t> backings();

// Both check that the parts add up.
pinned_stats_t process_stats();
pinned_info_t query(const void *pointer);
std::vector<size_t> chunk_ends(const void *pointer);
void check_nothing_is_held();

template <class Options> using Configure = std::function<void(Options &)>;
// Without `block`, what it gets is freed at once. So is the pool.
pinned_status_t try_allocate(size_t size, const Configure<pinned_alloc_options_t> &configure, void **block = nullptr);
pinned_status_t try_create(const Configure<pinned_pool_config_t> &configure);
pinned_status_t try_register(void *memory, size_t size, const Configure<pinned_register_options_t> &configure);
char *allocate_with(size_t size, const Configure<pinned_alloc_options_t> &configure);
char *map_untouched(size_t size);

class Pool {
public:
  explicit Pool(const std::function<void(pinned_pool_config_t &)> &configure = [](pinned_pool_config_t &) {});
  Pool(const Pool &) = delete;
  ~Pool();
  operator pinned_pool_t *() const { return pool_; }
  char *acquire(size_t size) const;
  void release(void *block) const;
  size_t trim(size_t keep = 0) const;
  pinned_stats_t stats() const;

private:
  pinned_pool_t *pool_ = nullptr;
};

// A pool of one backing. OS-locked memory may fall back, as the test may run with a small RLIMIT_MEMLOCK.
void set_backing(pinned_pool_config_t &config, uint32_t backing);
char *allocate(size_t size, uint32_t flags = 0);

void fill(void *block, size_t size, uint64_t seed);
bool holds(const void *block, size_t size, uint64_t seed);
// Sends a block to the GPU and back, each way in one copy, and checks the bytes. With no GPU it checks them in place.
void round_trip(void *block, size_t size);
// Whether the driver itself says that the address is pinned.
bool driver_has_pinned(const void *pointer);

void on_threads(int count, const std::function<void(int)> &body);
// A field of /proc/self/status in bytes, such as "VmRSS".
size_t process_bytes(const char *field);
size_t mapping_count();
size_t entries_of(const char *folder);

namespace cu {
CU_DECLARE(MemHostRegister, _v2, void *, size_t, unsigned)
CU_DECLARE(MemHostUnregister, , void *)
CU_DECLARE(MemHostGetFlags, , unsigned *, const void *)
CU_DECLARE(CtxGetCurrent, , Handle *)
CU_DECLARE(CtxCreate, _v2, Handle *, unsigned, int)
CU_DECLARE(CtxDestroy, _v2, Handle)
CU_DECLARE(DevicePrimaryCtxGetState, , int, unsigned *, int *)
CU_DECLARE(DevicePrimaryCtxReset, _v2, int)
constexpr int out_of_memory = 2, not_supported = 801, unknown = 999;
} // namespace cu

// The controls of the simulated driver, which tools/sim/src/control.rs documents.
namespace sim {
constexpr uint64_t for_good = UINT64_MAX;
void fail(const char *prefix, int code, uint64_t count = for_good, uint64_t skip = 0);
uint64_t heal();
uint64_t count(const char *what);
void fault_gpu();
} // namespace sim
