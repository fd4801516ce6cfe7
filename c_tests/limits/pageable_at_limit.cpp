// PINNED_PAGEABLE_AT_LIMIT: pageable memory where a limit would refuse the request.
#include "support/gpu.hpp"

namespace {

void check_pageable(char *block, size_t size) {
  CHECK_EQ(query(block).backing, PINNED_BACKING_PAGEABLE);
  CHECK_EQ(query(block).size, size);
  CHECK_LE(size, process_stats().pageable_bytes);
  round_trip(block, size);
}

} // namespace

TEST(allowing_pageable_memory_lifts_no_limit, ANY) {
  const Pool pool([](auto &it) { it.flags = PINNED_ALLOW_PAGEABLE, it.max_bytes = 2 * MiB; });
  char *all = pool.acquire(2 * MiB);
  void *refused = nullptr;
  REFUSED(pinned_pool_acquire(pool, 1, &refused), EXHAUSTED, "max_bytes");
  OK(pinned_set_limit(4 * MiB));
  REFUSED(pinned_alloc(4 * MiB, PINNED_ALLOW_PAGEABLE, &refused), OUT_OF_MEMORY, "pinned_set_limit");
  pool.release(all);
}

TEST(past_a_pools_limit_blocks_are_pageable_and_pinned_again_after, CUDA) {
  const Pool pool([](auto &it) { it.flags = PINNED_PAGEABLE_AT_LIMIT, it.max_bytes = 4 * MiB; }), other;
  char *all = pool.acquire(4 * MiB);
  void *late = nullptr;
  OK(acquire_within(pool, 100, 200'000, &late));
  char *more = pool.acquire(3 * MiB), *too_large = pool.acquire(40 * MiB);
  check_pageable(static_cast<char *>(late), 100), check_pageable(more, 3 * MiB), check_pageable(too_large, 40 * MiB);
  const pinned_stats_t stats = pool.stats();
  CHECK(stats.held_bytes == 4 * MiB && stats.failures == 0 && stats.waits == 1);

  REFUSED(pinned_pool_release(other, more), WRONG_POOL, "is not from");
  pool.release(more);
  REFUSED(pinned_pool_release(pool, more), DOUBLE_FREE, "already released");
  OK(pinned_pool_release_after(pool, too_large, Lane()));
  OK(pinned_free(late));
  pool.release(all);
  char *again = pool.acquire(3 * MiB);
  CHECK(driver_has_pinned(again));
  pool.release(again);
  CHECK(eventually([&] { return pool.trim(), process_stats().held_bytes == 0; }));
}

TEST(past_the_last_slot_a_pageable_block_is_as_long_as_a_slot, ANY) {
  char *beyond = nullptr;
  {
    const Pool pool([](auto &it) {
      it.flags = PINNED_PAGEABLE_AT_LIMIT | PINNED_NO_OVERSIZE, it.block_size = 5000, it.max_blocks = 1;
    });
    char *slot = pool.acquire(1);
    beyond = pool.acquire(1);
    void *refused = nullptr;
    REFUSED(pinned_pool_acquire(pool, 5001, &refused), TOO_LARGE, "PINNED_NO_OVERSIZE");
    OK(pinned_pool_close(pool));
    REFUSED(pinned_pool_acquire(pool, 1, &refused), CANCELLED, "closed");
    pool.release(slot);
  }
  check_pageable(beyond, 5000);
  OK(pinned_free(beyond));
  check_nothing_is_held();
}

TEST(past_the_budget_blocks_are_pageable_and_take_none_of_it, CUDA) {
  OK(pinned_set_limit(8 * MiB));
  const Pool pool([](auto &it) { it.flags = PINNED_PAGEABLE_AT_LIMIT; });
  char *past[] = {allocate(16 * MiB, PINNED_PAGEABLE_AT_LIMIT | PINNED_ZERO),
                  allocate(256 * MiB, PINNED_PAGEABLE_AT_LIMIT), pool.acquire(16 * MiB)};
  CHECK_EQ(std::count(past[0], past[0] + 16 * MiB, 0), 16 * MiB);
  for (char *block : past) check_pageable(block, query(block).size);
  for (char *small :
       {allocate(8 * MiB), allocate(1, PINNED_PAGEABLE_AT_LIMIT), allocate(1, PINNED_PAGEABLE_AT_LIMIT)}) {
    CHECK_EQ(uintptr_t(small) % 512, 0);
    OK(pinned_free(small));
  }
  char *within = allocate(8 * MiB, PINNED_PAGEABLE_AT_LIMIT);
  CHECK(driver_has_pinned(within));
  CHECK_EQ(process_stats().failures, 0);
  REFUSED(try_allocate(64 * 1024 * GiB, [](auto &it) { it.flags = PINNED_PAGEABLE_AT_LIMIT; }), OUT_OF_MEMORY,
          "to spare");
  for (char *block : {past[0], past[1], past[2], within}) OK(pinned_free(block));
  OK(pinned_trim(0, nullptr));
  check_nothing_is_held();
}

TEST(memory_that_others_map_cannot_be_pageable_at_the_limit, ANY) {
  REFUSED(try_allocate(1, [](auto &it) { it.flags = PINNED_PAGEABLE_AT_LIMIT | PINNED_SHAREABLE; }), INVALID_ARGUMENT,
          "PINNED_PAGEABLE_AT_LIMIT");
  REFUSED(try_create([](auto &it) { it.flags = PINNED_PAGEABLE_AT_LIMIT | PINNED_TRANSPORT; }), INVALID_ARGUMENT,
          "PINNED_PAGEABLE_AT_LIMIT");
  char memory[8];
  REFUSED(pinned_register(memory, sizeof memory, PINNED_PAGEABLE_AT_LIMIT), INVALID_ARGUMENT, "does not apply");
}
