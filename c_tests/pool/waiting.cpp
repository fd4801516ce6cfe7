// Back-pressure at a pool's limit.
#include "support/gpu.hpp"

#include <sys/resource.h>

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

TEST(an_oversize_wait_that_can_never_end_does_not_block_the_slots, ANY) {
  Pool pool([](auto &config) { config.block_size = MiB, config.initial_blocks = 8, config.max_bytes = 10 * MiB; });
  char *slot = pool.acquire(1);
  void *refused = nullptr;
  REFUSED(acquire_within(pool, 4 * MiB, PINNED_WAIT_FOREVER, &refused), EXHAUSTED, "no release could end a wait");
  pool.release(slot);
}

TEST(an_alignment_that_can_never_fit_is_too_large, CUDA) {
  Pool pool([](auto &config) { config.backing = PINNED_BACKING_HOST_ALLOC, config.max_bytes = 8 * MiB; });
  pinned_acquire_options_t options = PINNED_INIT(pinned_acquire_options_t);
  options.alignment = 8 * MiB, options.timeout_us = PINNED_WAIT_FOREVER;
  void *refused = nullptr;
  REFUSED(pinned_pool_acquire_with(pool, 4 * MiB, &options, &refused), TOO_LARGE, "host-alloc memory");
}
