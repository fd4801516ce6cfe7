// The budget of the process.
#include "support/gpu.hpp"

#include <sys/sysinfo.h>

TEST(the_budget_covers_pools_and_registrations, ANY) {
  OK(pinned_set_limit(8 * MiB));
  std::vector<char> memory(3 * MiB);
  Pool pool;
  char *block = pool.acquire(4 * MiB);
  OK(pinned_register(memory.data(), 2 * MiB, 0));
  void *refused = nullptr;
  REFUSED(pinned_alloc(4 * MiB, 0, &refused), OUT_OF_MEMORY, "6 MiB of the 8 MiB that pinned_set_limit allows");
  char *last = allocate(2 * MiB);
  REFUSED(pinned_register(memory.data() + 2 * MiB, 100, 0), OUT_OF_MEMORY, "pinned_set_limit");
  CHECK_EQ(process_stats().limit_bytes, 8 * MiB);

  void *awaited = nullptr;
  auto waiter = start_waiting(pool, 2 * MiB, &awaited);
  OK(pinned_unregister(memory.data()));
  OK(waiter.get());
  OK(pinned_set_limit(0));
  for (void *each : {awaited, static_cast<void *>(allocate(64 * MiB)), static_cast<void *>(last)})
    OK(pinned_free(each));
  pool.release(block);
}

TEST(the_limit_is_read_as_people_type_it, ANY) {
  for (auto [text, bytes] : {std::pair{"8G", 8 * GiB}, {"512MiB", 512 * MiB}, {" 1.5 gb ", 1536 * MiB}})
    passes_in_child([&, text = text, bytes = bytes] {
      setenv("PINNED_LIMIT", text, 1);
      CHECK_EQ(process_stats().limit_bytes, bytes);
      void *refused = nullptr;
      REFUSED(pinned_alloc(bytes + 1, 0, &refused), OUT_OF_MEMORY, "PINNED_LIMIT");
    });
  passes_in_child([] {
    setenv("PINNED_LIMIT", "40%", 1);
    struct sysinfo machine;
    sysinfo(&machine);
    CHECK(process_stats().limit_bytes > 0 && process_stats().limit_bytes <= 0.4 * machine.totalram * machine.mem_unit);
  });
  for (const char *nonsense : {"lots", "-1G", "150%", "8 gigs"})
    passes_in_child([&] {
      setenv("PINNED_LIMIT", nonsense, 1);
      void *refused = nullptr;
      REFUSED(pinned_alloc(1, 0, &refused), INVALID_ARGUMENT, "PINNED_LIMIT is");
    });
}

TEST(other_pools_give_up_idle_pieces_before_a_request_fails, MODERN) {
  OK(pinned_set_limit(32 * MiB));
  Pool mapped, registered([](auto &config) { config.backing = PINNED_BACKING_REGISTERED; });
  on_threads(1, [&](int) { mapped.release(mapped.acquire(16 * MiB)); });
  mapped.release(mapped.acquire(100));
  registered.release(registered.acquire(12 * MiB));
  void *refused = nullptr;
  REFUSED(pinned_alloc(33 * MiB, 0, &refused), OUT_OF_MEMORY, "pinned_trim would free 28 MiB");
  char *block = allocate(20 * MiB);
  CHECK_EQ(mapped.stats().held_bytes, 0);
  REFUSED(pinned_pool_acquire(mapped, 8 * MiB, &refused), OUT_OF_MEMORY, "pinned_trim would free 12 MiB");
  OK(pinned_free(allocate(8 * MiB)));
  CHECK_EQ(registered.stats().held_bytes, 0);
  OK(pinned_free(block));
}

TEST(the_driver_running_out_also_frees_idle_pieces_for_one_more_try, SIM) {
  Pool idle([](auto &config) { config.initial_bytes = 16 * MiB; });
  sim::fail("cuMemHostRegister", cu::out_of_memory, 1);
  OK(pinned_free(allocate(4 * MiB)));
  CHECK(sim::heal() == 1 && idle.stats().held_bytes == 0);
}

TEST(a_request_above_the_headroom_is_refused_before_a_page_is_touched, ANY) {
  OK(pinned_free(allocate(1)));
  const size_t too_much = process_stats().limit_bytes + 8 * GiB, peak = process_bytes("VmHWM");
  const size_t addresses = process_bytes("VmSize");
  void *refused = nullptr;
  Pool pool;
  REFUSED(pinned_alloc(too_much, PINNED_ALLOW_PAGEABLE, &refused), OUT_OF_MEMORY, "to spare");
  REFUSED(acquire_within(pool, too_much, PINNED_WAIT_FOREVER, &refused), OUT_OF_MEMORY, "to spare");
  REFUSED(pinned_pool_reserve(pool, too_much), OUT_OF_MEMORY, "to spare");
  REFUSED(pinned_pool_acquire(pool, size_t{1} << 45, &refused), OUT_OF_MEMORY, "to spare");
  CHECK_LE(process_bytes("VmHWM"), peak + 16 * MiB);
  CHECK_LE(process_bytes("VmSize"), addresses + GiB);
  // What was refused is not counted against later requests.
  pool.release(pool.acquire(8 * MiB));
}

TEST(a_wait_at_the_budget_outlasts_the_pools_own_shrinking, MODERN) {
  CHECK(cu::use_gpu());
  Lane lane;
  OK(pinned_set_limit(8 * MiB));
  Pool pool;
  char *pending = pool.acquire(2 * MiB);
  pool.release(pool.acquire(6 * MiB));
  lane.hold_up();
  OK(pinned_pool_release_after(pool, pending, lane));
  const ResumeSoon resume(lane);
  void *block = nullptr;
  OK(acquire_within(pool, 8 * MiB, PINNED_WAIT_FOREVER, &block));
  pool.release(block);
}

TEST(a_budget_of_no_whole_granules_can_be_used_in_full, ANY) {
  for (size_t limit : {MiB, 3 * MiB + 64 * KiB}) {
    OK(pinned_set_limit(limit));
    std::vector<char *> blocks(limit / (64 * KiB));
    for (char *&block : blocks) block = allocate(64 * KiB);
    CHECK_EQ(process_stats().held_bytes, limit);
    for (char *block : blocks) OK(pinned_free(block));
    OK(pinned_trim(0, nullptr));
  }
}

TEST(threads_racing_at_the_budget_are_not_refused_what_fits, MODERN) {
  OK(pinned_set_limit(8 * MiB));
  on_threads(4, [](int thread) {
    std::mt19937 random(thread);
    for (int i = 0; i < 50000; i++) OK(pinned_free(allocate(1 + random() % (512 * KiB))));
  });
}

TEST(a_registration_takes_idle_memory_from_the_pools, MODERN) {
  OK(pinned_set_limit(64 * MiB));
  OK(pinned_free(allocate(60 * MiB)));
  std::vector<char> memory(8 * MiB);
  OK(pinned_register(memory.data(), memory.size(), 0));
  OK(pinned_unregister(memory.data()));
}

TEST(a_waiter_at_the_budget_gets_memory_that_falls_idle_in_pieces, MODERN) {
  for (uint64_t timeout_us : {uint64_t{PINNED_WAIT_FOREVER}, uint64_t{5000000}}) {
    OK(pinned_set_limit(0));
    Pool pool;
    char *blocks[4];
    for (char *&block : blocks) block = pool.acquire(2 * MiB);
    for (int i : {1, 2}) pool.release(blocks[i]);
    pool.trim();
    OK(pinned_set_limit(4 * MiB));
    void *whole = nullptr;
    auto waiter = start_waiting(pool, 4 * MiB, &whole, timeout_us);
    for (int i : {0, 3}) pool.release(blocks[i]);
    OK(waiter.get());
    pool.release(whole);
  }
}

TEST(pools_that_shrink_and_grow_at_once_respect_their_reserve_and_the_budget, MODERN) {
  OK(pinned_set_limit(24 * MiB));
  Pool reserved([](auto &config) { config.initial_bytes = 8 * MiB, config.keep_bytes = PINNED_KEEP_NONE; });
  for (int round = 0; round < 30; round++) {
    char *blocks[4];
    for (char *&block : blocks) block = reserved.acquire(4 * MiB);
    on_threads(4, [&](int thread) { reserved.release(blocks[thread]); });
    CHECK_LE(8 * MiB, reserved.stats().held_bytes);
  }
  on_threads(4, [](int) {
    Pool pool([](auto &config) { config.keep_bytes = PINNED_KEEP_NONE; });
    for (int i = 0; i < 50; i++) {
      void *block = nullptr;
      if (pinned_pool_acquire(pool, 12 * MiB, &block) == PINNED_OK) pool.release(block);
    }
  });
  CHECK_LE(process_stats().peak_held_bytes, 24 * MiB);
}
