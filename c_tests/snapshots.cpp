// The statistics of the process, while its pools change.
#include "support/system.hpp"
#include "support/test.hpp"

#include <utility>

TEST(memory_that_moves_between_pools_is_not_counted_twice, SIM) {
  OK(pinned_set_limit(4 * MiB));
  const Pool first, middle, last;
  OK(pinned_pool_reserve(first, 2 * MiB));
  middle.release(middle.acquire(KiB));
  // Another thread needs this call to look into our cache of the middle pool, by when it has read the first.
  bool moved = false;
  os::on("membarrier", [&](long *) -> std::optional<long> {
    if (!std::exchange(moved, true)) on_threads(1, [&](int) { first.trim(), OK(pinned_pool_reserve(last, 2 * MiB)); });
    return {};
  });
  pinned_stats_t stats;
  on_threads(1, [&](int) { stats = process_stats(); });
  os::on("membarrier", [](long *) { return std::optional<long>(); });
  if (!moved) skip("this system has no membarrier");
  CHECK_EQ(stats.held_bytes, 4 * MiB);
  CHECK_EQ(stats.peak_held_bytes, 4 * MiB);
}
