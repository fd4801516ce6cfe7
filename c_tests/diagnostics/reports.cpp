// What the library says while its pools change or are full.
#include "support/dump.hpp"
#include "support/gpu.hpp"
#include "support/system.hpp"

#include <utility>

// Runs `read` on another thread. Midway, 2 MiB of the 4 MiB that are held move from the first of three pools to the
// last.
static void while_memory_moves(const std::function<void()> &read) {
  // Answers for the kernel, so that the move also happens where there is no such call. One thread runs at a time.
  std::function<void()> at_next_barrier;
  os::on("membarrier", [&](long *) -> std::optional<long> {
    if (at_next_barrier) std::exchange(at_next_barrier, nullptr)();
    return 0;
  });
  OK(pinned_set_limit(4 * MiB));
  const Pool first, middle, last;
  OK(pinned_pool_reserve(first, 2 * MiB));
  middle.release(middle.acquire(KiB));
  // The reader needs a barrier to look into our cache of the middle pool. By then it has read the first pool.
  bool moved = false;
  at_next_barrier = [&] {
    on_threads(1, [&](int) { first.trim(), OK(pinned_pool_reserve(last, 2 * MiB)); });
    moved = true;
  };
  on_threads(1, [&](int) { read(); });
  os::on("membarrier", [](long *) { return std::optional<long>(); });
  CHECK(moved);
}

TEST(memory_that_moves_between_pools_is_not_counted_twice, SIM) {
  pinned_stats_t stats;
  while_memory_moves([&] { stats = process_stats(); });
  CHECK_EQ(stats.held_bytes, 4 * MiB);
  CHECK_EQ(stats.peak_held_bytes, 4 * MiB);
}

TEST(a_dump_does_not_count_twice_what_moves_between_pools, SIM) {
  Json dump;
  while_memory_moves([&] { dump = take_dump(); });
  CHECK_EQ(dump["stats"].number("held_bytes"), 4 * MiB);
  CHECK_EQ(dump["pools"].items.size(), 3);
}

TEST(a_full_pool_advises_a_timeout_only_if_the_gpu_will_end_the_wait, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  const Pool mixed([](auto &config) { config.max_bytes = 2 * MiB; });
  const Pool slots([](auto &config) { config.block_size = 2 * MiB, config.max_blocks = 1; });
  for (const Pool *pool : {&mixed, &slots}) {
    void *block = pool->acquire(2 * MiB), *next;
    REFUSED(pinned_pool_acquire(*pool, 1, &next), EXHAUSTED, "; release blocks or raise max_b");
    lane.hold_up();
    OK(pinned_free_after(block, lane));
    REFUSED(pinned_pool_acquire(*pool, 1, &next), EXHAUSTED, "; pass a timeout or raise max_b");
    lane.finish();
  }
}
