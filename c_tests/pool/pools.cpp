// A pool's life, its statistics, and its use from many threads.
#include "support/test.hpp"

#include <future>
#include <mutex>

TEST(freed_blocks_merge_across_growth, MODERN) {
  Pool pool;
  std::vector<char *> blocks(96);
  for (char *&block : blocks) block = pool.acquire(256 * KiB);
  for (char *block : blocks) pool.release(block);
  char *whole = pool.acquire(24 * MiB);
  CHECK_EQ(pool.stats().held_bytes, 24 * MiB);
  round_trip(whole, 24 * MiB);
  pool.release(whole);
}

TEST(the_statistics_follow_every_call, ANY) {
  Pool pool([](auto &config) { config.initial_bytes = config.max_bytes = 4 * MiB; });
  char *small = pool.acquire(1000), *large = pool.acquire(2 * MiB + 1);
  void *refused = nullptr;
  REFUSED(pinned_pool_acquire(pool, 3 * MiB, &refused), EXHAUSTED, "4 MiB of 4 MiB is held");
  pinned_stats_t stats = pool.stats();
  CHECK(stats.in_use_bytes == 2 * MiB + 5 * KiB && stats.requested_bytes == 2 * MiB + 1001 && stats.in_use_blocks == 2);
  CHECK(stats.hits == 2 && stats.misses == 0 && stats.failures == 1 && stats.served_bytes == stats.requested_bytes);
  CHECK(stats.driver_ns > 0 && stats.free_blocks == 2 && stats.largest_free_bytes == 2 * MiB - 8 * KiB);
  pool.release(large);
  pool.release(small);
  stats = pool.stats();
  CHECK(stats.peak_in_use_bytes == 2 * MiB + 5 * KiB && stats.free_blocks == 1 && stats.largest_free_bytes == 4 * MiB);

  pool.trim();
  OK(pinned_pool_reset_peaks(pool));
  CHECK_EQ(pool.stats().peak_held_bytes + pool.stats().peak_in_use_bytes, 0);
  // The peak is reached from the thread's cache alone.
  for (size_t size : {8 * KiB, 64 * KiB}) pool.release(pool.acquire(size));
  char *cached[] = {pool.acquire(8 * KiB), pool.acquire(64 * KiB)};
  for (char *block : cached) pool.release(block);
  stats = pool.stats();
  CHECK(stats.peak_in_use_bytes == 72 * KiB && stats.hits == 5 && stats.misses == 1);
}

TEST(the_process_counts_outlive_a_pool, ANY) {
  {
    Pool pool;
    pool.release(pool.acquire(3 * MiB));
  }
  const pinned_stats_t stats = process_stats();
  CHECK(stats.held_bytes == 0 && stats.misses == 1 && stats.served_bytes == 3 * MiB);
  CHECK(stats.peak_in_use_bytes == 3 * MiB && stats.limit_bytes > 0);
}

TEST(reserved_memory_serves_without_growth, ANY) {
  for (uint32_t backing : backings()) {
    Pool pool([&](auto &config) { set_backing(config, backing), config.max_bytes = 64 * MiB; });
    OK(pinned_pool_reserve(pool, 16 * MiB));
    OK(pinned_pool_reserve(pool, 10 * MiB));
    REFUSED(pinned_pool_reserve(pool, 64 * MiB + 1), TOO_LARGE, "max_bytes");
    pool.release(pool.acquire(16 * MiB));
    CHECK(pool.stats().held_bytes == 16 * MiB && pool.stats().misses == 0);
    OK(pinned_pool_reserve(pool, 64 * MiB));
    CHECK_EQ(pool.stats().held_bytes, 64 * MiB);
  }
}

TEST(a_closed_pool_only_takes_blocks_back, ANY) {
  Pool pool;
  char *block = pool.acquire(100);
  pool.release(pool.acquire(100));
  OK(pinned_pool_close(pool));
  void *refused = nullptr;
  pool.release(block);
  REFUSED(pinned_pool_acquire(pool, 100, &refused), CANCELLED, "closed");
  REFUSED(pinned_pool_reserve(pool, 8 * MiB), CANCELLED, "closed");
  CHECK_EQ(pool.stats().in_use_blocks, 0);
}

TEST(blocks_outlive_their_pool, ANY) {
  for (uint32_t backing : backings()) {
    char *small = nullptr, *large = nullptr;
    {
      Pool pool([&](auto &config) { set_backing(config, backing); });
      small = pool.acquire(100), large = pool.acquire(3 * MiB);
    }
    Pool successor;
    REFUSED(pinned_pool_release(successor, small), WRONG_POOL, "");
    round_trip(small, 100);
    round_trip(large, 3 * MiB);
    const uint32_t got = query(small).backing;
    OK(pinned_free(small));
    on_threads(1, [&](int) { OK(pinned_free(large)); });
    if (got == PINNED_BACKING_REGISTERED || got == PINNED_BACKING_HOST_ALLOC) OK(pinned_trim(0, nullptr));
    CHECK_EQ(process_stats().held_bytes, 0);
  }
}

TEST(after_an_invalidate_no_old_memory_is_handed_out, ANY) {
  for (uint32_t backing : backings()) {
    Pool pool([&](auto &config) { set_backing(config, backing); });
    char *old = pool.acquire(4 * KiB);
    pool.release(pool.acquire(4 * KiB));
    const pinned_info_t region = query(old);
    OK(pinned_pool_invalidate(pool));
    char *fresh = pool.acquire(4 * KiB);
    CHECK(query(fresh).region_base != region.region_base);
    round_trip(old, 4 * KiB);
    pool.release(old);
    char *next = pool.acquire(4 * KiB);
    CHECK(query(next).region_base == query(fresh).region_base);
    pool.trim();
    CHECK_EQ(pool.stats().held_bytes, query(fresh).region_size);
    pool.release(fresh);
    pool.release(next);
  }
}

TEST(blocks_cached_by_an_idle_or_ended_thread_are_reachable, ANY) {
  Pool pool([](auto &config) { config.max_bytes = 4 * MiB; });
  auto hoard = [&] {
    std::vector<char *> blocks(64);
    for (char *&block : blocks) block = pool.acquire(64 * KiB);
    for (char *block : blocks) pool.release(block);
  };
  std::promise<void> hoarded, done;
  std::thread idle([&] {
    hoard();
    hoarded.set_value();
    done.get_future().wait();
  });
  hoarded.get_future().wait();
  std::thread(hoard).join();
  CHECK_EQ(pool.stats().cached_bytes, 4 * MiB);
  CHECK_EQ(pool.trim(), 4 * MiB);
  done.set_value();
  idle.join();
}

TEST(a_long_block_that_a_thread_keeps_is_counted_and_reachable, ANY) {
  constexpr size_t size = 16 * MiB;
  Pool pool;
  auto hoard = [&] {
    for (int i = 0; i < 4; i++) pool.release(pool.acquire(size - i));
  };
  std::promise<void> hoarded, done;
  std::thread idle([&] { hoard(), hoarded.set_value(), done.get_future().wait(); });
  hoarded.get_future().wait();
  std::thread(hoard).join();
  hoard();
  char *block = pool.acquire(size);
  OK(pinned_pool_release(pool, block));
  REFUSED(pinned_pool_release(pool, block), DOUBLE_FREE, "already released");
  const pinned_stats_t stats = pool.stats();
  CHECK(stats.peak_held_bytes == size && stats.cached_bytes == size && stats.peak_in_use_bytes == size);
  CHECK(stats.hits == 12 && stats.misses == 1 && stats.served_bytes == 13 * size - 18 && stats.requested_bytes == 0);

  hoard();
  pool.release(pool.acquire(size / 2 + MiB)), pool.release(pool.acquire(KiB));
  CHECK_EQ(pool.stats().peak_held_bytes, size);
  hoard();
  CHECK_EQ(pool.trim(), size);
  done.set_value();
  idle.join();
}

TEST(long_blocks_that_threads_keep_do_not_add_to_the_peak, ANY) {
  Pool pool([](auto &config) { config.initial_bytes = 48 * MiB; });
  std::function<void(int)> in_turn = [&](int left) {
    for (int i = 0; i < 3; i++) pool.release(pool.acquire(16 * MiB));
    if (left > 0) std::thread(in_turn, left - 1).join();
  };
  in_turn(2);
  CHECK_EQ(pool.stats().peak_in_use_bytes, 16 * MiB);
}

TEST(a_long_block_is_not_kept_across_an_invalidate, ANY) {
  Pool pool;
  for (int i = 0; i < 3; i++) pool.release(pool.acquire(16 * MiB));
  char *old = pool.acquire(16 * MiB);
  OK(pinned_pool_invalidate(pool));
  char *small = pool.acquire(KiB);
  pool.release(old);
  const uint64_t misses = pool.stats().misses;
  pool.release(pool.acquire(16 * MiB)), pool.release(small);
  CHECK_EQ(pool.stats().misses, misses + 1);
}

TEST(pools_and_threads_come_and_go_without_a_leak, ANY) {
  auto cycle = [](int count) {
    for (int i = 0; i < count; i++) {
      Pool pool([](auto &config) { config.backing = PINNED_BACKING_PAGEABLE, config.max_bytes = 64 * KiB; });
      pool.release(pool.acquire(100));
      on_threads(1, [&](int) { pool.release(pool.acquire(100)); });
    }
    return process_bytes("VmRSS");
  };
  const size_t warm = cycle(100);
  CHECK_LE(cycle(3000), warm + MiB);
}

TEST(threads_that_swap_blocks_never_share_one, ANY) {
  Pool pool;
  struct Parcel {
    char *block = nullptr;
    size_t size = 0, seed = 0;
  };
  std::vector<Parcel> parcels(64);
  std::vector<std::mutex> locks(parcels.size());
  auto unpack = [&](const Parcel &parcel) {
    CHECK(holds(parcel.block, std::min(parcel.size, 2 * KiB), parcel.seed));
    if (parcel.size > 4 * KiB) CHECK(holds(parcel.block + parcel.size - 64, 64, parcel.seed));
    OK(pinned_free(parcel.block));
  };
  on_threads(8, [&](int thread) {
    std::mt19937_64 random(thread);
    for (int i = 0; i < 20000; i++) {
      Parcel parcel{nullptr, 1 + random() % (size_t{64} << random() % 16), random()};
      parcel.block = i % 2 ? pool.acquire(parcel.size) : allocate(parcel.size);
      fill(parcel.block, std::min(parcel.size, 2 * KiB), parcel.seed);
      if (parcel.size > 4 * KiB) fill(parcel.block + parcel.size - 64, 64, parcel.seed);
      const size_t place = random() % parcels.size();
      {
        std::lock_guard<std::mutex> lock(locks[place]);
        std::swap(parcel, parcels[place]);
      }
      unpack(parcel);
      if (random() % 500 == 0) pool.stats();
      if (random() % 3000 == 0) OK(pinned_trim(0, nullptr));
      if (random() % 10000 == 0) OK(pinned_pool_invalidate(pool));
    }
  });
  for (const Parcel &parcel : parcels) unpack(parcel);
  OK(pinned_trim(0, nullptr));
  const pinned_stats_t stats = process_stats();
  CHECK(stats.held_bytes == 0 && stats.requested_bytes == 0 && stats.hits + stats.misses == 8 * 20000);
}

TEST(a_thread_that_first_calls_in_its_last_destructor_leaks_no_cache, ANY) {
  static pthread_key_t key;
  CHECK(pthread_key_create(&key, [](void *) { OK(pinned_free(allocate(100))); }) == 0);
  auto cycle = [](int count) {
    for (int i = 0; i < count; i++) on_threads(1, [](int) { pthread_setspecific(key, &key); });
    return process_bytes("VmRSS");
  };
  const size_t warm = cycle(100);
  CHECK_LE(cycle(3000), warm + MiB);
}
