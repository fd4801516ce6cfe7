// The cost of a call does not depend on how many pools, blocks or streams there are.
#include "support/gpu.hpp"
#include "support/instructions.hpp"

#include <deque>

namespace {

// Measures `call` among `few` things and among `many`. `add` makes one more.
void check_cost_is_flat(size_t few, size_t many, const std::function<void()> &add, const std::function<void()> &call) {
  size_t count = 0;
  const auto cost_among = [&](size_t wanted) {
    for (; count < wanted; count++) add();
    // The first call may grow a list, or bind a symbol.
    call();
    return std::min(count_instructions(call), count_instructions(call));
  };
  const uint64_t among_few = cost_among(few);
  CHECK_LE(among_few, 150000);
  CHECK_LE(cost_among(many), among_few + among_few / 2);
}

pinned_pool_t *create_pool() {
  pinned_pool_t *pool = nullptr;
  OK(pinned_pool_create(nullptr, &pool));
  return pool;
}

void skip_headroom_checks() { setenv("PINNED_HEADROOM", "0", 1); }

} // namespace

TEST(creating_and_destroying_a_pool_does_not_visit_the_others, NONE) {
  check_cost_is_flat(10, 3000, create_pool, [] { OK(pinned_pool_destroy(create_pool())); });
}

TEST(destroyed_pools_that_still_have_blocks_do_not_slow_the_next_destroy, NONE) {
  skip_headroom_checks();
  const auto destroy_with_a_block = [] {
    const Pool pool([](auto &it) { it.backing = PINNED_BACKING_PAGEABLE, it.max_bytes = 64 * KiB; });
    pool.acquire(1);
  };
  check_cost_is_flat(10, 1000, destroy_with_a_block, [] { OK(pinned_pool_destroy(create_pool())); });
}

TEST(a_shareable_block_costs_the_same_among_many, NONE) {
  skip_headroom_checks();
  const auto shareable = [] { return allocate(4 * KiB, PINNED_SHAREABLE); };
  check_cost_is_flat(10, 800, shareable, [&] { OK(pinned_free(shareable())); });
}

TEST(the_statistics_of_a_fragmented_pool_do_not_scan_its_free_ranges, NONE) {
  for (const bool slots : {false, true}) {
    for (const size_t size : {size_t{256}, 16 * KiB}) {
      in_case("blocks of " + std::to_string(size) + (slots ? " in slots" : ""));
      const size_t pairs = 2000;
      const Pool pool([&](auto &it) { it.backing = PINNED_BACKING_PAGEABLE, it.block_size = slots ? size : 0; });
      std::vector<char *> blocks(2 * pairs);
      for (char *&block : blocks) block = pool.acquire(size);
      // The rest of the last growth would be the largest free range.
      while (pool.stats().cached_bytes >= size) pool.acquire(size);
      size_t next = 0;
      const auto free_every_other = [&] { pool.release(blocks[2 * next++]); };
      pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
      check_cost_is_flat(20, pairs, free_every_other, [&] { OK(pinned_pool_stats(pool, &stats)); });
      CHECK(stats.free_blocks >= pairs && stats.largest_free_bytes >= size);
    }
  }
}

TEST(the_statistics_do_not_scan_the_pending_blocks, SIM) {
  CHECK(cu::use_gpu());
  Lane busy;
  const Pool pool([](auto &it) { it.initial_bytes = 4 * MiB; });
  busy.hold_up();
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  check_cost_is_flat(
      20, 5000, [&] { OK(pinned_free_after(pool.acquire(256), busy)); }, [&] { OK(pinned_pool_stats(pool, &stats)); });
  CHECK_EQ(stats.pending_bytes, 5000 * 256);
  busy.finish();
}

TEST(releases_on_any_number_of_busy_streams_make_a_few_queries_each, SIM) {
  CHECK(cu::use_gpu());
  std::deque<Lane> lanes(256);
  for (const size_t streams : {1, 2, 31, 32, 33, 64, 65, 256}) {
    for (const size_t size : {4 * KiB, 64 * KiB}) {
      in_case(std::to_string(streams) + " streams and blocks of " + std::to_string(size));
      const size_t pairs = 1500;
      const Pool pool([&](auto &it) { it.initial_bytes = pairs * size; });
      for (size_t i = 0; i < streams; i++) lanes[i].hold_up();
      const uint64_t before = sim::count("cuEventQuery");
      for (size_t i = 0; i < pairs; i++) {
        const uint64_t before_pair = sim::count("cuEventQuery");
        OK(pinned_free_after(pool.acquire(size), lanes[i % streams]));
        CHECK_LE(sim::count("cuEventQuery") - before_pair, 12);
      }
      CHECK_LE(sim::count("cuEventQuery") - before, pairs);
      for (size_t i = 0; i < streams; i++) lanes[i].finish();
    }
  }
}

TEST(a_pool_finds_the_one_finished_stream_among_many_before_it_grows, CUDA) {
  CHECK(cu::use_gpu());
  // A real GPU runs only so many streams side by side.
  std::deque<Lane> lanes(is_simulated() ? 40 : 6);
  const Pool pool([&](auto &it) { it.initial_bytes = lanes.size() * 2 * MiB; });
  std::vector<char *> blocks(lanes.size());
  for (char *&block : blocks) block = pool.acquire(2 * MiB);
  for (size_t i = 0; i < lanes.size(); i++) lanes[i].hold_up(), OK(pinned_free_after(blocks[i], lanes[i]));
  for (const size_t finished : {lanes.size() - 1, size_t{0}, lanes.size() / 2}) {
    lanes[finished].finish();
    CHECK(pool.acquire(2 * MiB) == blocks[finished]);
  }
  for (Lane &lane : lanes) lane.finish();
}
