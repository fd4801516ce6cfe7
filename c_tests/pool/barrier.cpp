// A thread uses its own cache without a fence. That is sound only if every other thread that enters the cache calls
// membarrier first. The race is too narrow to provoke, so these tests watch for the call.
#include "support/system.hpp"

#include <linux/membarrier.h>

namespace {

// Counts the library's barriers. It answers for the kernel, so that the tests also run where there is no such call.
// That is safe because no two of their threads run at once.
struct Barriers {
  bool registered = false;
  int count = 0;

  Barriers() {
    os::on("membarrier", [this](long *arguments) -> std::optional<long> {
      const int command = static_cast<int>(arguments[0]);
      if (command == MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) return registered = true, 0;
      if (command == MEMBARRIER_CMD_PRIVATE_EXPEDITED && registered) return count++, 0;
      return os::refuse(EPERM);
    });
  }
  ~Barriers() {
    os::on("membarrier", [](long *) { return std::optional<long>(); });
  }
};

} // namespace

TEST(every_flush_of_another_threads_cache_calls_membarrier, ANY) {
  Barriers barriers;
  const Pool pool;
  for (int round = 0; round < 3; round++) {
    pool.release(pool.acquire(KiB));
    barriers.count = 0;
    on_threads(1, [&](int) { pool.trim(); });
    CHECK_LE(1, barriers.count);
    CHECK_EQ(pool.stats().held_bytes, 0);
  }
}

TEST(using_a_threads_own_cache_calls_no_membarrier, ANY) {
  Barriers barriers;
  const Pool pool;
  pool.release(pool.acquire(KiB));
  CHECK(barriers.registered);
  barriers.count = 0;
  for (int i = 0; i < 1000; i++) pool.release(pool.acquire(KiB));
  CHECK_EQ(barriers.count, 0);
}
