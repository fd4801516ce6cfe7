// Fixed-slot pools.
#include "support/test.hpp"

#include <set>

// Takes every slot, shows that there is no other, and gives them back.
static void check_all_slots(const Pool &pool, size_t size, size_t count) {
  std::set<char *> slots;
  for (size_t i = 0; i < count; i++) slots.insert(pool.acquire(i % 2 ? size : 1));
  CHECK_EQ(slots.size(), count);
  void *refused = nullptr;
  REFUSED(pinned_pool_acquire(pool, 1, &refused), EXHAUSTED, "");
  CHECK_EQ(pool.stats().free_blocks, 0);
  for (char *slot : slots) pool.release(slot);
  CHECK_EQ(pool.stats().free_blocks, count);
}

TEST(exactly_max_blocks_slots_are_to_be_had, ANY) {
  for (uint32_t backing : backings())
    for (size_t size : {size_t{1000}, 768 * KiB, 3 * MiB}) {
      Pool pool([&](auto &config) {
        set_backing(config, backing);
        config.block_size = size, config.initial_blocks = 2, config.max_blocks = 7;
      });
      check_all_slots(pool, size, 7);
      pool.trim();
      check_all_slots(pool, size, 7);
    }
}

TEST(a_max_bytes_of_whole_slots_gives_every_one, ANY) {
  for (size_t size : {64 * KiB, 768 * KiB, 5 * MiB})
    for (size_t initial : {0, 3}) {
      Pool pool([&](auto &config) {
        config.block_size = size, config.initial_blocks = initial, config.max_bytes = 9 * size;
      });
      check_all_slots(pool, size, 9);
    }
}

TEST(initial_slots_and_later_ones_are_registered, MODERN) {
  Pool pool([](auto &config) { config.block_size = 4 * MiB, config.initial_blocks = 2; });
  CHECK(pool.stats().held_bytes == 8 * MiB && pool.stats().free_blocks == 2);
  char *slots[] = {pool.acquire(1), pool.acquire(1), pool.acquire(1)};
  CHECK_EQ(pool.stats().misses, 1);
  CHECK_EQ(query(slots[1]).backing, PINNED_BACKING_REGISTERED);
  CHECK_EQ(query(slots[2]).backing, PINNED_BACKING_REGISTERED);
  for (char *slot : slots) pool.release(slot);
}

TEST(an_oversize_request_is_served_once_outside_the_slots, ANY) {
  Pool pool([](auto &config) {
    config.block_size = 1000 * KiB + 1, config.initial_blocks = config.max_blocks = 4, config.max_bytes = 16 * MiB;
  });
  const size_t slots_only = pool.stats().held_bytes;
  for (size_t size : {1000 * KiB + 2, 3 * MiB, 10 * MiB}) {
    char *oversize = pool.acquire(size);
    round_trip(oversize, size);
    check_all_slots(pool, 1000 * KiB + 1, 4);
    void *refused = nullptr;
    REFUSED(pinned_pool_acquire(pool, 12 * MiB, &refused), EXHAUSTED, "max_bytes");
    pool.release(oversize);
    // Registered memory cannot go back at a release, which must not wait.
    if (machine_is("old")) pool.trim(slots_only), OK(pinned_pool_reserve(pool, slots_only));
    CHECK_EQ(pool.stats().held_bytes, slots_only);
  }
}

TEST(an_oversize_request_can_be_refused, ANY) {
  Pool pool([](auto &config) { config.block_size = 1000, config.flags = PINNED_NO_OVERSIZE; });
  void *refused = nullptr;
  REFUSED(pinned_pool_acquire(pool, 1001, &refused), TOO_LARGE, "slots hold 1000 bytes");
  pool.release(pool.acquire(1000));
}

TEST(an_oversize_block_that_took_all_of_max_bytes_costs_no_slot, ANY) {
  for (uint32_t backing : backings()) {
    Pool pool([&](auto &config) {
      set_backing(config, backing);
      config.block_size = MiB, config.max_blocks = 8, config.max_bytes = 8 * MiB;
    });
    for (size_t oversize : {8 * MiB, 7 * MiB + 512 * KiB, 2 * MiB + 1}) {
      pool.release(pool.acquire(oversize));
      std::vector<char *> slots(8);
      for (char *&slot : slots) slot = pool.acquire(MiB);
      for (char *slot : slots) pool.release(slot);
      pool.trim();
    }
  }
}

TEST(failed_growth_costs_no_slot, SIMS) {
  Pool pool([](auto &config) { config.block_size = 2 * MiB, config.max_blocks = 5; });
  char *first = pool.acquire(1);
  for (int code : {cu::out_of_memory, cu::unknown}) {
    sim::fail("cuMem", code);
    for (int i = 0; i < 20; i++) {
      void *refused = nullptr;
      CHECK_EQ(pinned_pool_acquire(pool, i % 2 ? 1 : 3 * MiB, &refused),
               code == cu::unknown ? PINNED_ERR_CUDA : PINNED_ERR_OUT_OF_MEMORY);
    }
    sim::heal();
  }
  CHECK_EQ(pool.stats().failures, 40);
  pool.release(first);
  check_all_slots(pool, 2 * MiB, 5);
}

TEST(threads_sharing_just_enough_slots_are_never_refused, ANY) {
  Pool pool([](auto &config) { config.block_size = 64 * KiB, config.max_blocks = 8; });
  on_threads(4, [&](int thread) {
    for (int i = 0; i < 20000; i++) {
      char *slots[] = {pool.acquire(100), i % (thread + 2) ? nullptr : pool.acquire(64 * KiB)};
      for (char *slot : slots) pool.release(slot);
    }
  });
  check_all_slots(pool, 64 * KiB, 8);
}

TEST(all_of_a_slot_may_be_used_whatever_was_asked, ANY) {
  Pool pool([](auto &config) { config.block_size = 5000; });
  char *slot = pool.acquire(1);
  CHECK_EQ(query(slot + 4999).size, 5000);
  OK(pinned_wait(slot + 4999, 0));
  OK(pinned_memset(slot, 0, 5000));
  REFUSED(pinned_memset(slot, 0, 5001), INVALID_ARGUMENT, "run past");
  pool.release(slot);
}

TEST(zeroing_covers_all_of_a_slot, ANY) {
  const Pool pool([](auto &it) { it.block_size = 64 * KiB, it.max_blocks = 1; });
  char *slot = pool.acquire(1);
  std::memset(slot, 1, 64 * KiB);
  pool.release(slot);
  pinned_acquire_options_t options = PINNED_INIT(pinned_acquire_options_t);
  options.flags = PINNED_ZERO;
  OK(pinned_pool_acquire_with(pool, 100, &options, reinterpret_cast<void **>(&slot)));
  CHECK_EQ(std::count(slot, slot + 64 * KiB, 0), 64 * KiB);
  pool.release(slot);
}
