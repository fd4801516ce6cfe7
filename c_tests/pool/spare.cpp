// A pool with spare_bytes: its thread keeps memory idle and collects, so that acquires do not call the driver.
#include "support/gpu.hpp"

#include <csignal>
#include <filesystem>
#include <fstream>
#include <unistd.h>
#include <utility>

namespace {

// The folders in /proc of the pools' threads.
std::vector<std::string> spare_threads() {
  std::vector<std::string> found;
  for (const auto &task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    if (std::ifstream(task.path() / "comm") >> name && name == "pinned-spare") found.push_back(task.path());
  }
  return found;
}

std::string status_of_the_spare_thread(const std::string &field) {
  CHECK(eventually([] { return spare_threads().size() == 1; }));
  std::ifstream status(spare_threads()[0] + "/status");
  std::string word;
  while (status >> word && word != field + ":") continue;
  CHECK(status >> word);
  return word;
}

void await_idle(const Pool &pool, size_t bytes) {
  CHECK(eventually([&] { return pool.stats().cached_bytes >= bytes; }));
}

// Gives what the pool holds, once that has stayed the same for many of the thread's rounds.
size_t settled_bytes(const Pool &pool) {
  for (size_t before = SIZE_MAX;; std::this_thread::sleep_for(60ms))
    if (const size_t now = pool.stats().held_bytes; std::exchange(before, now) == now) return now;
}

} // namespace

TEST(the_spare_is_refilled_so_that_no_acquire_grows_the_pool, ANY) {
  for (const uint32_t backing : backings())
    for (const size_t slot : {size_t{0}, 768 * KiB}) {
      in_case("backing " + std::to_string(backing) + ", slots of " + std::to_string(slot));
      const Pool pool([&](auto &it) { set_backing(it, backing), it.block_size = slot, it.spare_bytes = 8 * MiB; });
      std::vector<char *> blocks;
      for (int i = 0; i < 24; i++) await_idle(pool, 8 * MiB), blocks.push_back(pool.acquire(768 * KiB));
      await_idle(pool, 8 * MiB);
      round_trip(blocks.back(), 768 * KiB);
      const pinned_stats_t stats = pool.stats();
      CHECK_EQ(stats.misses, 0);
      CHECK_LE(stats.cached_bytes, 13 * MiB);
      for (char *block : blocks) pool.release(block);
    }
  check_nothing_is_held();
}

TEST(an_acquire_wakes_the_spare_thread_which_otherwise_sleeps, ANY) {
  const Pool pool([](auto &it) { it.spare_bytes = 4 * MiB; });
  await_idle(pool, 4 * MiB);
  CHECK(eventually([] {
    const std::string before = status_of_the_spare_thread("voluntary_ctxt_switches");
    std::this_thread::sleep_for(300ms);
    return status_of_the_spare_thread("voluntary_ctxt_switches") == before;
  }));
  char *block = pool.acquire(3 * MiB);
  await_idle(pool, 4 * MiB);
  pool.release(block);
}

TEST(the_spare_stays_within_max_bytes_and_max_blocks, ANY) {
  std::atomic<int> warnings = 0;
  const auto count = [](uint32_t level, const char *line, void *sum) {
    *static_cast<std::atomic<int> *>(sum) += level == PINNED_LOG_WARNING && std::strstr(line, "spare_bytes");
  };
  OK(pinned_set_log_callback(count, &warnings));
  {
    const Pool bytes([](auto &it) { it.max_bytes = 41 * MiB, it.spare_bytes = GiB; });
    await_idle(bytes, 41 * MiB);
    const Pool slots([](auto &it) { it.block_size = MiB, it.max_blocks = 5, it.spare_bytes = GiB; });
    await_idle(slots, 5 * MiB);
    CHECK_EQ(settled_bytes(bytes), 41 * MiB);
    CHECK_LE(settled_bytes(slots), 6 * MiB);
  }
  CHECK_EQ(warnings, 0);
  OK(pinned_set_log_callback(nullptr, nullptr));
  for (const size_t bytes : {SIZE_MAX, 60000 * GiB})
    REFUSED(try_create([&](auto &it) { it.spare_bytes = bytes; }), INVALID_ARGUMENT, "more than this machine has");
}

TEST(keep_bytes_frees_none_of_the_spare, MODERN) {
  const Pool pool([](auto &it) { it.keep_bytes = PINNED_KEEP_NONE, it.spare_bytes = 8 * MiB; });
  await_idle(pool, 8 * MiB);
  pool.release(pool.acquire(64 * MiB));
  const size_t held = settled_bytes(pool);
  CHECK(8 * MiB <= held && held <= 20 * MiB);
  const uint64_t in_driver = pool.stats().driver_ns;
  for (int i = 0; i < 20; i++) pool.release(pool.acquire(4 * KiB)), std::this_thread::sleep_for(1ms);
  CHECK_EQ(pool.stats().driver_ns, in_driver);
}

TEST(the_spare_thread_collects_without_any_call, SIMS) {
  cu::use_gpu();
  Lane lane;
  const Pool pool([](auto &it) { it.keep_bytes = PINNED_KEEP_NONE, it.spare_bytes = 2 * MiB, it.block_size = MiB; });
  char *block = pool.acquire(64 * MiB);
  settled_bytes(pool);
  std::this_thread::sleep_for(100ms);
  fill(block, MiB, 1);
  lane.hold_up();
  lane.upload(block, MiB);
  OK(pinned_free_after(block, lane));
  const uint64_t queries = sim::count("cuEventQuery");
  CHECK(eventually([&] { return sim::count("cuEventQuery") > queries + 2; }));
  CHECK_LE(64 * MiB, pool.stats().pending_bytes);
  lane.finish();
  CHECK(lane.received(MiB, 1));
  // Once it has the block, the thread has nothing left to ask the driver.
  CHECK(eventually([] {
    const uint64_t before = sim::count("cuEventQuery");
    return std::this_thread::sleep_for(150ms), sim::count("cuEventQuery") == before;
  }));
  const uint64_t before = sim::count("cuEventQuery");
  CHECK_EQ(pool.stats().pending_bytes, 0);
  CHECK_EQ(sim::count("cuEventQuery"), before);
}

TEST(with_a_spare_only_releases_call_the_driver_and_the_pool_stays_small, SIM) {
  cu::use_gpu();
  Lane lane;
  const Pool pool([](auto &it) { it.initial_bytes = 16 * MiB, it.spare_bytes = 2 * MiB; });
  for (int step = 0; step < 200; step++) {
    void *blocks[16];
    const uint64_t calls = sim::count("cu");
    for (int i = 0; i < 16; i++) blocks[i] = pool.acquire((8 + (i + step) % 24) * KiB);
    CHECK_EQ(sim::count("cu"), calls);
    if (step < 100)
      OK(pinned_free_many_after(blocks, 16, lane));
    else
      for (void *block : blocks) OK(pinned_free_after(block, lane));
    lane.finish();
  }
  CHECK_EQ(pool.stats().peak_held_bytes, 16 * MiB);
}

TEST(a_pool_with_a_spare_reuses_no_block_under_a_copy, CUDA) {
  cu::use_gpu();
  Lane lane(8 * MiB);
  const Pool pool([](auto &it) { it.spare_bytes = 4 * MiB; });
  const auto size_of = [](size_t i) { return i % 32 ? 4 * KiB + i * 64 : 9 * MiB; };
  lane.hold_up();
  for (size_t i = 0; i < 100; i++) {
    char *block = pool.acquire(size_of(i));
    fill(block, 4 * KiB, i);
    lane.upload(block, 4 * KiB, i * 4 * KiB);
    i % 2 ? OK(pinned_free_after(block, lane)) : OK(pinned_free_many_after(reinterpret_cast<void **>(&block), 1, lane));
    if (i % 32 == 0) std::this_thread::sleep_for(5ms);
  }
  lane.finish();
  for (size_t i = 0; i < 100; i++) CHECK(lane.received(4 * KiB, i, i * 4 * KiB));
}

TEST(after_a_trim_or_an_invalidate_the_spare_returns_with_the_next_acquire, ANY) {
  const Pool pool([](auto &it) { it.spare_bytes = 96 * MiB; });
  for (int round = 0; round < 4; round++) {
    // The first two rounds meet the thread at work.
    if (round >= 2) await_idle(pool, 96 * MiB);
    round % 2 ? OK(pinned_pool_invalidate(pool)) : OK(pinned_trim(0, nullptr));
    CHECK_EQ(pool.stats().held_bytes, 0);
    std::this_thread::sleep_for(20ms);
    CHECK_EQ(pool.stats().held_bytes, 0);
    pool.release(pool.acquire(KiB));
    std::this_thread::sleep_for(1ms);
  }
}

TEST(a_request_at_the_limit_takes_another_pools_spare_for_good, MODERN) {
  OK(pinned_set_limit(32 * MiB));
  const Pool greedy([](auto &it) { it.spare_bytes = 24 * MiB; }), needy;
  await_idle(greedy, 24 * MiB);
  char *block = needy.acquire(24 * MiB);
  needy.release(block), needy.trim();
  greedy.release(greedy.acquire(KiB));
  std::this_thread::sleep_for(20ms);
  CHECK_LE(greedy.stats().held_bytes, 2 * MiB);
  CHECK(eventually([&] { return greedy.release(greedy.acquire(KiB)), greedy.stats().cached_bytes >= 24 * MiB; }));
}

TEST(a_spare_that_cannot_be_pinned_is_reported_once_and_is_never_pageable, SIMS) {
  static std::atomic<int> warnings;
  const auto count = [](uint32_t, const char *line, void *) { warnings += !!std::strstr(line, "its spare_bytes"); };
  OK(pinned_set_log_callback(count, nullptr));
  sim::fail("cuMemHost", cu::out_of_memory);
  const Pool pool([](auto &it) { it.flags = PINNED_DEVICE_MAP | PINNED_ALLOW_PAGEABLE, it.spare_bytes = 8 * MiB; });
  CHECK(eventually([] { return warnings == 1; }));
  const uint64_t tries = sim::count("cuMemHostRegister");
  CHECK_EQ(settled_bytes(pool), 0);
  CHECK_EQ(sim::count("cuMemHostRegister"), tries);
  sim::heal();
  CHECK(eventually([&] { return pool.release(pool.acquire(KiB)), pool.stats().cached_bytes >= 8 * MiB; }));
  CHECK(warnings == 1 && pool.stats().pageable_bytes == 0);
}

TEST(the_spare_thread_ends_with_its_pool_and_takes_no_signal, ANY) {
  {
    const Pool plain, pool([](auto &it) { it.spare_bytes = 2 * MiB; });
    await_idle(pool, 2 * MiB);
    const uint64_t blocked = std::stoull(status_of_the_spare_thread("SigBlk"), nullptr, 16);
    CHECK(blocked >> (SIGTERM - 1) & 1);
    OK(pinned_pool_close(pool));
    CHECK(eventually([] { return spare_threads().empty(); }));
  }
  for (int i = 0; i < 20; i++) {
    OK(try_create([](auto &it) { it.spare_bytes = 16 * MiB; }));
    check_nothing_is_held();
  }
  CHECK(eventually([] { return spare_threads().empty(); }));
}

TEST(a_pool_whose_thread_cannot_start_is_not_created, NO_GPU) {
  os::fail("pthread_create", sim::for_good);
  REFUSED(try_create([](auto &it) { it.initial_bytes = it.spare_bytes = MiB; }), OUT_OF_MEMORY, "spare_bytes");
  os::heal();
  check_nothing_is_held();
}

TEST(the_spare_threads_callbacks_may_trim_and_destroy_its_pool, ANY) {
  static std::atomic<pinned_pool_t *> pool;
  static std::atomic<int> regions;
  static std::atomic<bool> destroyed;
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  config.flags = PINNED_TRANSPORT, config.spare_bytes = 2 * MiB;
  config.region_callback = [](uint32_t event, const pinned_descriptor_t *, void *) {
    CHECK(eventually([] { return pool != nullptr; }));
    if (event == PINNED_REGION_ADDED) OK(pinned_pool_trim(pool, 0, nullptr));
    return regions += event == PINNED_REGION_ADDED ? 1 : -1, 0;
  };
  const auto destroy = [](uint32_t, const char *line, void *) {
    if (std::strstr(line, "grew")) OK(pinned_pool_destroy(pool)), destroyed = true;
  };
  OK(pinned_set_log_callback(destroy, nullptr));
  pinned_pool_t *made = nullptr;
  OK(pinned_pool_create(&config, &made));
  pool = made;
  CHECK(eventually([] { return destroyed && spare_threads().empty(); }));
  CHECK_EQ(regions, 0);
  check_nothing_is_held();
}

TEST(a_process_exits_only_once_the_spare_thread_has_left_the_driver, ANY) {
  passes_in_child([] {
    static std::atomic<int> entered, left;
    std::atexit([] {
      std::this_thread::sleep_for(20ms);
      if (entered != 1 || left != 1) _exit(1);
    });
    pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
    config.flags = PINNED_TRANSPORT, config.spare_bytes = GiB;
    config.region_callback = [](uint32_t, const pinned_descriptor_t *, void *) {
      return entered++, std::this_thread::sleep_for(300ms), left++, 0;
    };
    pinned_pool_t *pool = nullptr;
    OK(pinned_pool_create(&config, &pool));
    CHECK(eventually([] { return entered > 0; }));
  });
}

TEST(a_device_may_be_reset_after_a_trim_of_a_pool_with_a_spare, CUDA) {
  const Pool pool([](auto &it) { it.flags = PINNED_DEVICE_MAP, it.spare_bytes = 16 * MiB; });
  for (int round = 0; round < 2; round++) {
    cu::use_gpu();
    Lane lane;
    char *block = pool.acquire(9 * MiB);
    round_trip(block, MiB);
    OK(pinned_free_after(block, lane));
    lane.finish(), pool.trim();
    CU(DevicePrimaryCtxReset(0));
    CHECK(cu::use_gpu());
    OK(pinned_invalidate());
  }
  pool.release(pool.acquire(KiB));
  await_idle(pool, 16 * MiB);
  char *block = pool.acquire(2 * MiB);
  CHECK(driver_has_pinned(block));
  pool.release(block);
}

TEST(the_spare_thread_leaves_a_capture_intact, CUDA) {
  cu::use_gpu();
  Lane captured, other;
  const Pool pool([](auto &it) { it.flags = PINNED_DEVICE_MAP, it.spare_bytes = 16 * MiB; });
  CU(StreamBeginCapture(captured.stream, cu::global_mode));
  char *kept = pool.acquire(12 * MiB);
  OK(pinned_free_after(pool.acquire(9 * MiB), other));
  std::this_thread::sleep_for(20ms);
  await_idle(pool, 16 * MiB);
  cu::Handle graph = nullptr;
  CU(StreamEndCapture(captured.stream, &graph));
  CU(GraphDestroy(graph));
  pool.release(kept);
}

TEST(cached_blocks_of_another_size_do_not_pass_for_a_spare, ANY) {
  const Pool pool([](auto &it) { it.flags = PINNED_DEVICE_MAP, it.spare_bytes = 16 * MiB; });
  await_idle(pool, 16 * MiB);
  std::vector<char *> blocks;
  // Statistics would flush the caches, so the log tells who has grown the pool.
  static thread_local int growths;
  static std::atomic<int> all_growths;
  const auto count = [](uint32_t, const char *line, void *) {
    if (std::strstr(line, "grew")) growths++, all_growths++;
  };
  const auto await_rest = [] {
    for (int before = -1; std::exchange(before, all_growths) != all_growths;) std::this_thread::sleep_for(150ms);
  };
  OK(pinned_set_log_callback(count, nullptr));
  for (int i = 0; i < 400; i++) blocks.push_back(pool.acquire(64 * KiB));
  for (char *block : std::exchange(blocks, {})) pool.release(block);
  await_rest(), growths = 0;
  for (int i = 0; i < 16; i++) {
    blocks.push_back(pool.acquire(2 * MiB));
    if (i % 4 == 0) await_rest();
  }
  CHECK_EQ(growths, 0);
  for (char *block : blocks) pool.release(block);
}

TEST(a_spare_holds_whole_blocks_of_the_longest_size_in_use, ANY) {
  const Pool pool([](auto &it) { it.flags = PINNED_DEVICE_MAP, it.spare_bytes = 16 * MiB; });
  await_idle(pool, 16 * MiB);
  std::vector<char *> blocks;
  for (int i = 0; i < 20; i++) {
    CHECK(eventually([&] { return pool.stats().largest_free_bytes >= 2 * MiB + 300 * KiB; }));
    blocks.push_back(pool.acquire(2 * MiB + 300 * KiB));
  }
  CHECK_EQ(pool.stats().misses, 0);
  for (char *block : blocks) pool.release(block);
}

TEST(a_fragmented_pool_that_keeps_nothing_does_not_free_and_pin_its_spare_in_turn, MODERN) {
  for (const size_t slot : {3 * MiB, size_t{0}}) {
    const Pool pool(
        [&](auto &it) { it.block_size = slot, it.keep_bytes = PINNED_KEEP_NONE, it.spare_bytes = 4 * MiB; });
    std::vector<char *> blocks(32);
    for (char *&block : blocks) block = pool.acquire(3 * MiB);
    for (size_t i = 0; i < blocks.size(); i += 2) pool.release(blocks[i]);
    CHECK(eventually([&] {
      const uint64_t before = pool.stats().driver_ns;
      return std::this_thread::sleep_for(100ms), pool.stats().driver_ns == before;
    }));
    for (size_t i = 1; i < blocks.size(); i += 2) pool.release(blocks[i]);
  }
}

TEST(with_a_spare_a_cached_block_serves_its_whole_class_unless_blocks_have_to_fit_in_max_bytes, ANY) {
  const Pool unlimited([](auto &it) { it.spare_bytes = 4 * MiB; });
  for (const size_t size : {16 * KiB, 64 * KiB, MiB}) {
    char *shortest = unlimited.acquire(size + 1), *neighbour = unlimited.acquire(size + 1);
    unlimited.release(shortest);
    CHECK(unlimited.acquire(size + size / 4) == shortest);
    unlimited.release(shortest), unlimited.release(neighbour);
  }
  const Pool limited([](auto &it) { it.initial_bytes = it.max_bytes = 4 * MiB, it.spare_bytes = MiB; });
  std::vector<char *> blocks(4 * MiB / (68 * KiB));
  for (char *&block : blocks) block = limited.acquire(68 * KiB);
  for (char *block : blocks) limited.release(block);
}

TEST(with_a_spare_a_block_takes_at_most_256_kib_more_than_requested, ANY) {
  const Pool pool([](auto &it) { it.initial_bytes = 16 * MiB, it.spare_bytes = 4 * MiB; });
  for (size_t size = 64 * KiB + 1; size < 3 * MiB; size += 64 * KiB)
    for (const size_t more : {128 * KiB, 300 * KiB, 480 * KiB}) {
      // The statistics flush the caches, so the longer block is the only one there.
      CHECK_EQ(pool.stats().in_use_bytes, 0);
      pool.release(pool.acquire(size + more));
      char *block = pool.acquire(size);
      CHECK_LE(pool.stats().in_use_bytes, size + 256 * KiB);
      pool.release(block);
    }
}

TEST(a_spare_makes_way_for_a_block_that_it_cannot_hold, ANY) {
  for (const size_t slot : {MiB, size_t{0}}) {
    const Pool pool([&](auto &it) {
      it.block_size = slot, it.max_bytes = 64 * MiB, it.spare_bytes = 40 * MiB, it.flags = PINNED_SHAREABLE;
    });
    await_idle(pool, 40 * MiB);
    pool.release(pool.acquire(60 * MiB));
  }
}

TEST(a_spare_takes_what_the_process_limit_leaves, ANY) {
  OK(pinned_set_limit(22 * MiB));
  const Pool pool([](auto &it) { it.spare_bytes = 256 * MiB; });
  await_idle(pool, 20 * MiB);
}

TEST(a_stuck_spare_thread_does_not_hold_up_another_pools_refusal, ANY) {
  static std::atomic<bool> entered, refused;
  OK(pinned_set_limit(16 * MiB));
  const Pool other, stuck([](auto &it) {
    it.flags = PINNED_TRANSPORT, it.spare_bytes = 8 * MiB;
    it.region_callback = [](uint32_t, const pinned_descriptor_t *, void *) {
      return entered = true, CHECK(eventually([] { return refused.load(); })), 0;
    };
  });
  CHECK(eventually([] { return entered.load(); }));
  void *block = nullptr;
  REFUSED(pinned_pool_acquire(other, 12 * MiB, &block), OUT_OF_MEMORY, "pinned_set_limit");
  refused = true;
}
