// How much memory is held, and that it goes back.
#include "support/test.hpp"

#include <cmath>

// What the system itself says is pinned. A real driver's own memory shows in no count of this process.
static bool system_count(size_t &bytes, uint32_t backing) {
  if (is_simulated())
    bytes = sim::count("pinned_bytes");
  else if (backing != PINNED_BACKING_MAPPED)
    bytes = process_bytes("VmRSS");
  else
    return false;
  return true;
}

TEST(a_size_just_over_a_power_of_two_is_not_doubled, ANY) {
  OK(pinned_free(allocate(256 * MiB)));
  for (size_t size : {256 * MiB + 1, 33 * MiB, 64 * MiB + 1, 2 * MiB + 1}) {
    in_case(std::to_string(size));
    const uint32_t backing = size >= 256 * MiB ? PINNED_BACKING_REGISTERED : allocation_backing();
    size_t before = 0, after = 0;
    system_count(before, backing);
    char *block = allocate(size);
    const pinned_stats_t stats = process_stats();
    CHECK_LE(stats.held_bytes, size + 2 * MiB);
    CHECK_EQ(stats.requested_bytes, size);
    if (system_count(after, backing))
      CHECK_LE(std::llabs(static_cast<long long>(after - before - stats.held_bytes)), is_simulated() ? 0 : 2 * MiB);
    OK(pinned_free(block));
    OK(pinned_trim(0, nullptr));
  }
}

TEST(a_trim_gives_a_gibibyte_back_and_says_so, ANY) {
  for (uint32_t backing : {uint32_t{PINNED_BACKING_AUTO}, backings().at(has_cuda() ? 3 : 2)}) {
    Pool pool([&](auto &config) { set_backing(config, backing); });
    std::vector<char *> blocks;
    for (int i = 0; i < 16; i++) std::memset(blocks.emplace_back(pool.acquire(64 * MiB)), 1, 64 * MiB);
    const bool resident = query(blocks[0]).backing != PINNED_BACKING_MAPPED || is_simulated();
    for (char *block : blocks) pool.release(block);
    CHECK_EQ(pool.stats().cached_bytes, GiB);
    const size_t before = process_bytes("VmRSS");
    CHECK_EQ(pool.trim(), GiB);
    CHECK_EQ(pool.stats().held_bytes, 0);
    if (resident) CHECK_LE(GiB - 8 * MiB, before - process_bytes("VmRSS"));
    for (char *block : blocks) CHECK(!driver_has_pinned(block));
  }
}

TEST(a_trim_keeps_what_it_is_told_to_and_what_is_in_use, ANY) {
  Pool pool;
  std::vector<char *> blocks;
  for (int i = 0; i < 16; i++) fill(blocks.emplace_back(pool.acquire(4 * MiB)), 4 * MiB, i);
  for (int i = 0; i < 16; i++)
    if (i != 7) pool.release(blocks[i]);
  CHECK_EQ(pool.trim(SIZE_MAX), 0);
  CHECK_EQ(pool.trim(20 * MiB), 40 * MiB);
  CHECK_EQ(pool.trim(PINNED_KEEP_NONE), 20 * MiB);
  CHECK(holds(blocks[7], 4 * MiB, 7));
  char *refilled = pool.acquire(24 * MiB);
  round_trip(refilled, 24 * MiB);
  CHECK_EQ(pool.stats().held_bytes, 28 * MiB);
  pool.release(refilled);
  pool.release(blocks[7]);
}

TEST(a_trim_of_the_process_shares_keep_bytes_among_the_pools, ANY) {
  Pool first, second;
  for (const Pool *pool : {&first, &second}) {
    char *blocks[] = {pool->acquire(8 * MiB), pool->acquire(8 * MiB)};
    for (char *block : blocks) pool->release(block);
  }
  size_t released = 0;
  OK(pinned_trim(24 * MiB, &released));
  CHECK_EQ(released, 8 * MiB);
  CHECK_EQ(process_stats().cached_bytes, 24 * MiB);
}

TEST(many_small_blocks_take_few_mappings_and_waste_little, ANY) {
  Pool pool;
  pool.release(pool.acquire(1));
  const size_t mappings = mapping_count();
  std::vector<char *> blocks(100000);
  for (size_t i = 0; i < blocks.size(); i++) blocks[i] = pool.acquire(256 * (1 + i % 3));
  const pinned_stats_t stats = pool.stats();
  CHECK_EQ(stats.in_use_blocks, blocks.size());
  CHECK_LE(stats.held_bytes, stats.requested_bytes + 2 * MiB + stats.requested_bytes / 100);
  CHECK_LE(mapping_count(), mappings + 100);
  std::shuffle(blocks.begin(), blocks.end(), std::mt19937(1));
  for (char *block : blocks) pool.release(block);
  CHECK_EQ(pool.trim(), stats.held_bytes);
}

TEST(a_long_churn_stays_bounded, ANY) {
  Pool pool;
  std::mt19937_64 random(1);
  std::vector<char *> slots(256);
  size_t mappings = 0;
  for (int i = 0; i < 100000; i++) {
    char *&slot = slots[random() % slots.size()];
    pool.release(slot);
    slot = pool.acquire(size_t(std::exp2(8 + 15 * std::generate_canonical<double, 53>(random))));
    if (i == 0) mappings = mapping_count();
  }
  const pinned_stats_t stats = pool.stats();
  // Blocks cannot merge across registrations.
  CHECK_LE(stats.held_bytes, stats.peak_in_use_bytes * (machine_is("old") ? 2.0 : 1.4));
  CHECK_LE(mapping_count(), mappings + 300);
  if (is_simulated()) CHECK_EQ(sim::count("events"), 0);
  for (char *slot : slots) pool.release(slot);
}

TEST(any_max_bytes_can_be_used_in_full_and_is_never_exceeded, ANY) {
  for (size_t limit : {64 * KiB, MiB, MiB + 77, 3 * MiB, 5 * MiB + 64 * KiB, 33 * MiB}) {
    in_case(std::to_string(limit));
    Pool pool([&](auto &config) { config.max_bytes = limit; });
    const size_t whole = limit / (64 * KiB) * 64 * KiB;
    void *block = nullptr;
    REFUSED(pinned_pool_acquire(pool, limit + 1, &block), TOO_LARGE, "max_bytes");
    pool.release(pool.acquire(whole));
    pool.trim();
    std::vector<char *> blocks(whole / (64 * KiB));
    for (char *&each : blocks) each = pool.acquire(64 * KiB);
    REFUSED(pinned_pool_acquire(pool, 64 * KiB, &block), EXHAUSTED, "raise max_bytes");
    CHECK_EQ(pool.stats().in_use_bytes, whole);
    for (char *each : blocks) pool.release(each);
  }
}

TEST(at_the_limit_scattered_idle_pieces_are_traded_for_one_block, MODERN) {
  Pool pool([](auto &config) { config.max_bytes = 16 * MiB; });
  char *blocks[8];
  for (char *&block : blocks) block = pool.acquire(2 * MiB);
  for (int i = 0; i < 8; i += 2) pool.release(blocks[i]);
  void *refused = nullptr;
  REFUSED(pinned_pool_acquire(pool, 10 * MiB, &refused), EXHAUSTED, "8 MiB of it in use");
  CHECK_EQ(pool.stats().held_bytes, 16 * MiB);
  char *large = pool.acquire(8 * MiB);
  round_trip(large, 8 * MiB);
  pool.release(large);
  for (int i = 1; i < 8; i += 2) pool.release(blocks[i]);
}

TEST(keep_bytes_bounds_idle_memory_without_a_trim, MODERN) {
  for (size_t keep : {size_t{PINNED_KEEP_NONE}, 8 * MiB}) {
    Pool pool([&](auto &config) { config.keep_bytes = keep; });
    for (size_t size : {size_t{100}, 6 * MiB, 64 * MiB}) {
      pool.release(pool.acquire(size));
      CHECK_LE(pool.stats().held_bytes, keep);
    }
    CHECK_EQ(pool.stats().held_bytes > 0, keep > 1);
  }
}

TEST(a_reservation_outlasts_keep_bytes_but_not_a_trim, ANY) {
  Pool pool([](auto &config) {
    config.initial_bytes = 32 * MiB;
    config.keep_bytes = PINNED_KEEP_NONE;
  });
  pool.release(pool.acquire(100));
  pool.release(pool.acquire(100 * MiB));
  CHECK_LE(32 * MiB, pool.stats().held_bytes);
  pool.trim();
  CHECK_EQ(pool.stats().held_bytes, 0);
}

TEST(the_default_pool_neither_hoards_nor_thrashes, MODERN) {
  std::vector<char *> blocks(12);
  for (char *&block : blocks) block = allocate(64 * MiB);
  for (int i = 0; i < 6; i++) OK(pinned_free_sync(blocks[i]));
  CHECK_EQ(process_stats().cached_bytes, 384 * MiB);
  for (int i = 6; i < 12; i++) OK(pinned_free_sync(blocks[i]));
  CHECK_EQ(process_stats().held_bytes, 256 * MiB);
  OK(pinned_free(allocate(200 * MiB)));
  const uint64_t misses = process_stats().misses;
  for (int i = 0; i < 20; i++) OK(pinned_free_sync(allocate(200 * MiB)));
  CHECK_EQ(process_stats().misses, misses);
}

// A look at the statistics empties the caches, so each pool is looked at once.
TEST(cached_blocks_do_not_keep_a_pool_from_shrinking, MODERN) {
  Pool pool([](auto &config) { config.keep_bytes = 8 * MiB; });
  std::mt19937 random(1);
  std::vector<char *> blocks(30000);
  for (char *&block : blocks) block = pool.acquire(size_t{256} << random() % 8);
  std::shuffle(blocks.begin(), blocks.end(), random);
  for (char *block : blocks) pool.release(block);
  const pinned_stats_t stats = pool.stats();
  CHECK_LE(200 * MiB, stats.peak_held_bytes);
  CHECK_LE(stats.held_bytes, 12 * MiB);
}

TEST(an_emptied_pool_serves_a_large_block_under_an_odd_limit, MODERN) {
  Pool large([](auto &config) { config.max_bytes = 101 * MiB; });
  char *first = large.acquire(50 * MiB);
  void *second = nullptr;
  pinned_pool_acquire(large, 50 * MiB + 512 * KiB, &second);
  large.release(first);
  large.release(second);
  large.release(large.acquire(60 * MiB));
  Pool small([](auto &config) { config.max_bytes = 10000000, config.initial_bytes = 5 * MiB; });
  small.release(small.acquire(9 * MiB));
}

TEST(a_large_alignment_costs_only_what_is_counted, SIM) {
  pinned_acquire_options_t options = PINNED_INIT(pinned_acquire_options_t);
  void *blocks[2] = {};
  Pool mapped, combined([](auto &config) { config.flags = PINNED_WRITE_COMBINED; });
  options.alignment = GiB;
  for (void *&block : blocks) OK(pinned_pool_acquire_with(mapped, 4 * KiB, &options, &block));
  CHECK_EQ(mapped.stats().peak_held_bytes, 4 * MiB);
  for (void *block : blocks) mapped.release(block);
  options.alignment = 16 * MiB;
  OK(pinned_pool_acquire_with(combined, 4 * KiB, &options, blocks));
  CHECK_EQ(process_stats().held_bytes, sim::count("pinned_bytes"));
  combined.release(blocks[0]);
}
