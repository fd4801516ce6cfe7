// Back-pressure at a pool's limit, and the budget of the process.
#include "support/gpu.hpp"

#include <future>
#include <sys/resource.h>
#include <sys/sysinfo.h>

// Starts an acquire on another thread, and returns once it is waiting.
static std::future<pinned_status_t> start_waiting(const Pool &pool, size_t size, void **block,
                                                  uint64_t timeout_us = PINNED_WAIT_FOREVER) {
  const uint64_t waits = pool.stats().waits;
  auto waiter = std::async(std::launch::async, [=, &pool] { return acquire_within(pool, size, timeout_us, block); });
  CHECK(eventually([&] { return pool.stats().waits > waits; }));
  return waiter;
}

TEST(a_wait_at_the_limit_ends_with_a_release_or_the_deadline, ANY) {
  Pool pool([](auto &config) { config.name = "staging", config.max_bytes = 2 * MiB; });
  char *blocks[] = {pool.acquire(MiB), pool.acquire(MiB)};
  void *block = nullptr;
  const auto start = std::chrono::steady_clock::now();
  REFUSED(acquire_within(pool, MiB, 30000, &block), TIMEOUT, "pool \"staging\" cannot serve 1 MiB: after 30ms");
  CHECK(std::chrono::steady_clock::now() - start >= 30ms);
  auto waiter = start_waiting(pool, MiB, &block);
  pool.release(blocks[0]);
  OK(waiter.get());
  CHECK(block == blocks[0] && pool.stats().waits == 2 && pool.stats().failures == 1);
  pool.release(block);
  pool.release(blocks[1]);
}

TEST(a_waiter_sleeps_and_wakes_when_the_gpu_is_done, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  Pool pool([](auto &config) { config.max_bytes = 2 * MiB; });
  char *only = pool.acquire(2 * MiB);
  void *block = nullptr;
  rusage before, after;
  getrusage(RUSAGE_THREAD, &before);
  REFUSED(acquire_within(pool, 100, 300000, &block), TIMEOUT, "");
  lane.hold_up();
  OK(pinned_pool_release_after(pool, only, lane));
  REFUSED(acquire_within(pool, 100, 300000, &block), TIMEOUT, "2 MiB waiting on the GPU");
  getrusage(RUSAGE_THREAD, &after);
  // It goes to sleep, and not very often.
  CHECK(after.ru_nvcsw > before.ru_nvcsw && after.ru_nvcsw < before.ru_nvcsw + 1000);
  const ResumeSoon resume(lane);
  OK(acquire_within(pool, 100, PINNED_WAIT_FOREVER, &block));
  CHECK(resume.happened());
  pool.release(block);
}

TEST(waiters_are_served_in_order_and_small_requests_do_not_starve_a_large_one, ANY) {
  Pool pool([](auto &config) { config.initial_bytes = config.max_bytes = 4 * MiB; });
  char *held = pool.acquire(2 * MiB);
  pool.release(pool.acquire(100));
  void *large = nullptr, *small = nullptr, *refused = nullptr;
  auto first = start_waiting(pool, 4 * MiB, &large), second = start_waiting(pool, 100, &small);
  REFUSED(pinned_pool_acquire(pool, 100, &refused), EXHAUSTED, "2 earlier requests are waiting");
  pool.release(held);
  OK(first.get());
  CHECK(second.wait_for(20ms) == std::future_status::timeout);
  pool.release(large);
  OK(second.get());
  pool.release(small);
}

TEST(a_waiter_that_gives_up_lets_the_next_one_through, ANY) {
  Pool pool([](auto &config) { config.initial_bytes = config.max_bytes = 4 * MiB; });
  char *held = pool.acquire(2 * MiB);
  void *large = nullptr, *small = nullptr;
  auto first = start_waiting(pool, 4 * MiB, &large, 200000);
  OK(acquire_within(pool, 100, PINNED_WAIT_FOREVER, &small));
  CHECK_EQ(first.get(), PINNED_ERR_TIMEOUT);
  pool.release(small);
  pool.release(held);
}

TEST(a_wait_for_a_slot_does_not_hold_up_an_oversize_request, ANY) {
  Pool pool([](auto &config) { config.block_size = KiB, config.max_blocks = 1; });
  char *only = pool.acquire(1);
  void *slot = nullptr;
  auto waiter = start_waiting(pool, 1, &slot);
  pool.release(pool.acquire(MiB));
  pool.release(only);
  OK(waiter.get());
  pool.release(slot);
}

TEST(closing_a_pool_ends_its_waits, ANY) {
  Pool pool([](auto &config) { config.block_size = KiB, config.max_blocks = 1; });
  char *only = pool.acquire(1);
  void *blocks[3] = {};
  std::vector<std::future<pinned_status_t>> waiters;
  for (void *&block : blocks) waiters.push_back(start_waiting(pool, 1, &block));
  OK(pinned_pool_close(pool));
  for (auto &waiter : waiters) CHECK_EQ(waiter.get(), PINNED_ERR_CANCELLED);
  pool.release(only);
}

TEST(a_wait_that_can_never_end_fails, CUDA) {
  Pool pool([](auto &config) { config.backing = PINNED_BACKING_REGISTERED, config.max_bytes = 8 * MiB; });
  char *blocks[] = {pool.acquire(3 * MiB), pool.acquire(3 * MiB)};
  void *block = nullptr;
  REFUSED(acquire_within(pool, 9 * MiB, PINNED_WAIT_FOREVER, &block), TOO_LARGE, "");
  REFUSED(acquire_within(pool, 5 * MiB, PINNED_WAIT_FOREVER, &block), EXHAUSTED, "no release could end a wait");
  for (char *each : blocks) pool.release(each);
  REFUSED(acquire_within(pool, 5 * MiB, PINNED_WAIT_FOREVER, &block), EXHAUSTED, "trim the pool to free 6 MiB");
  pool.trim();
  pool.release(pool.acquire(5 * MiB));
}

TEST(threads_racing_at_a_limit_never_pass_it_or_miss_a_cached_block, ANY) {
  constexpr size_t threads = 8, each = 4, size = 64 * KiB;
  Pool pool([](auto &config) { config.max_bytes = threads * each * size; });
  on_threads(threads, [&](int thread) {
    std::mt19937 random(thread);
    for (int round = 0; round < 5000; round++) {
      std::vector<char *> blocks(1 + random() % each);
      for (char *&block : blocks) block = pool.acquire(size);
      if (random() % 50 == 0) std::this_thread::yield();
      for (char *block : blocks) pool.release(block);
    }
  });
  CHECK_EQ(pool.stats().failures, 0);
}

TEST(a_large_waiter_is_served_amid_a_stream_of_small_ones, ANY) {
  Pool pool([](auto &config) { config.initial_bytes = config.max_bytes = 4 * MiB; });
  std::atomic<bool> done = false;
  on_threads(5, [&](int thread) {
    for (int round = 0; thread == 0 ? round < 50 : !done; round++) {
      void *block = nullptr;
      OK(acquire_within(pool, thread == 0 ? 4 * MiB : 64 * KiB, 30000000, &block));
      std::this_thread::yield();
      pool.release(block);
    }
    done = true;
  });
}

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
  REFUSED(pinned_alloc(8 * MiB, 0, &refused), OUT_OF_MEMORY, "pinned_trim would free 12 MiB");
  OK(pinned_trim(0, nullptr));
  OK(pinned_free(allocate(8 * MiB)));
  OK(pinned_free(block));
}

TEST(the_driver_running_out_also_frees_idle_pieces_for_one_more_try, SIM) {
  Pool idle([](auto &config) { config.initial_bytes = 16 * MiB; });
  sim::fail("cuMemCreate", cu::out_of_memory, 1);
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
}

TEST(an_oversize_wait_that_can_never_end_does_not_block_the_slots, ANY) {
  Pool pool([](auto &config) { config.block_size = MiB, config.initial_blocks = 8, config.max_bytes = 10 * MiB; });
  char *slot = pool.acquire(1);
  void *refused = nullptr;
  REFUSED(acquire_within(pool, 4 * MiB, PINNED_WAIT_FOREVER, &refused), EXHAUSTED, "no release could end a wait");
  pool.release(slot);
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
