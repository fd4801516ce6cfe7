// Pools of registered regions: how much they hold, and when their idle regions go back.
#include "support/copier.hpp"

namespace {

void keeping_nothing(pinned_pool_config_t &config) {
  config.backing = PINNED_BACKING_REGISTERED, config.keep_bytes = PINNED_KEEP_NONE;
}

// A pool for other code that is at its limit, with 16 MiB in use and 48 MiB idle in regions of 4 MiB.
class FullOfShortRegions : public Pool {
public:
  FullOfShortRegions() : Pool([](auto &it) { it.flags = PINNED_DEVICE_MAP, it.max_bytes = 64 * MiB; }) {
    for (char *&block : blocks) block = acquire(4 * MiB);
    for (int i = 4; i < 16; i++) release(blocks[i]);
  }
  char *blocks[16];
};

} // namespace

TEST(rising_sizes_do_not_make_the_default_pool_hoard, CUDA) {
  for (size_t mib = 1; mib <= 255; mib++) OK(pinned_free(allocate(mib * MiB)));
  CHECK_LE(process_stats().peak_held_bytes, 600 * MiB);
}

TEST(a_pool_of_small_blocks_grows_in_longer_steps_as_it_holds_more, CUDA) {
  for (size_t block_size : {size_t{0}, MiB}) {
    const Pool pool([&](auto &it) { it.flags = PINNED_DEVICE_MAP, it.block_size = block_size; });
    std::vector<char *> blocks(512);
    for (char *&block : blocks) block = pool.acquire(MiB);
    CHECK_LE(pool.stats().misses, 70);
    CHECK_LE(pool.stats().held_bytes, 544 * MiB);
    for (char *block : blocks) pool.release(block);
  }
}

TEST(every_call_that_waits_gives_back_what_other_pools_do_not_keep, CUDA) {
  static char memory[100];
  const auto registered = [](auto &it) { it.backing = PINNED_BACKING_REGISTERED, it.initial_bytes = MiB; };
  const Pool trimmed(registered), invalidated(registered);
  std::optional<Copier> copier;
  const std::pair<const char *, std::function<void()>> calls[] = {
      {"pinned_free_sync", [] { OK(pinned_free_sync(allocate(1))); }},
      {"pinned_free of a dedicated region", [] { OK(pinned_free(allocate(1, PINNED_SHAREABLE))); }},
      {"pinned_unregister", [] { OK(pinned_register(memory, sizeof memory, 0)), OK(pinned_unregister(memory)); }},
      {"pinned_trim", [] { OK(pinned_trim(SIZE_MAX, nullptr)); }},
      {"pinned_pool_trim", [&] { trimmed.trim(); }},
      {"pinned_pool_invalidate", [&] { OK(pinned_pool_invalidate(invalidated)); }},
      {"pinned_pool_destroy", [&] { OK(try_create(registered)); }},
      {"pinned_copier_create", [&] { copier.emplace(); }},
      {"pinned_copier_destroy", [&] { copier.reset(); }},
      {"pinned_device_trim", [] {
         pinned_device_buffer_t buffer = PINNED_INIT(pinned_device_buffer_t);
         OK(pinned_device_alloc(0, 1, &buffer)), OK(pinned_device_free(buffer.ptr));
         OK(pinned_device_trim(0, 0, nullptr));
       }}};
  CHECK(cu::use_gpu());
  Lane lane;
  const Pool nothing(keeping_nothing), everything(registered);
  const Pool some([](auto &it) { keeping_nothing(it), it.keep_bytes = 8 * MiB; });
  for (const auto &[name, call] : calls) {
    in_case(name);
    for (const Pool *pool : {&nothing, &some, &everything}) {
      char *blocks[] = {pool->acquire(4 * MiB), pool->acquire(4 * MiB), pool->acquire(4 * MiB)};
      pool->release(blocks[0]), pool->release(blocks[1]);
      OK(pinned_free_after(blocks[2], lane));
    }
    lane.finish();
    call();
    CHECK_EQ(nothing.stats().held_bytes, 0);
    CHECK_EQ(some.stats().held_bytes, 8 * MiB);
    CHECK_EQ(everything.stats().held_bytes, 13 * MiB);
  }
}

TEST(calls_on_a_mapped_pool_do_not_wait_for_another_pools_surplus, MODERN) {
  CHECK(cu::use_gpu());
  Lane spinning;
  const Pool registered(keeping_nothing);
  registered.release(registered.acquire(4 * MiB));
  spinning.hold_up();
  {
    const Pool mapped;
    mapped.release(mapped.acquire(MiB));
    mapped.trim();
    mapped.release(mapped.acquire(MiB));
  }
  OK(try_allocate(256 * MiB, [](auto &it) { it.backing = PINNED_BACKING_MAPPED; }));
  CHECK(spinning.is_busy() && registered.stats().held_bytes == 4 * MiB);
  spinning.finish();
}

TEST(a_wait_takes_nothing_from_a_transport_or_a_reservation, CUDA) {
  const Pool reserved([](auto &it) { keeping_nothing(it), it.initial_bytes = 8 * MiB; });
  const Pool transport([](auto &it) { it.flags = PINNED_TRANSPORT, it.initial_bytes = 8 * MiB; });
  reserved.release(reserved.acquire(16 * MiB));
  OK(pinned_free_sync(allocate(1)));
  OK(pinned_set_limit(20 * MiB));
  REFUSED(try_allocate(10 * MiB, [](auto &) {}), OUT_OF_MEMORY, "pinned_trim would free");
  CHECK(reserved.stats().held_bytes == 8 * MiB && transport.stats().held_bytes == 8 * MiB);
}

TEST(the_drop_in_neither_hoards_nor_pins_anew, CUDA) {
  char *live = allocate(100, PINNED_WRITE_COMBINED);
  for (size_t mib = 1; mib <= 255; mib += 50) OK(pinned_free_sync(allocate(mib * MiB, PINNED_WRITE_COMBINED)));
  CHECK_LE(process_stats().cached_bytes, 288 * MiB);
  OK(pinned_free_sync(allocate(255 * MiB, PINNED_WRITE_COMBINED)));
  const uint64_t misses = process_stats().misses;
  for (int i = 0; i < 5; i++) OK(pinned_free_sync(allocate(255 * MiB, PINNED_WRITE_COMBINED)));
  CHECK_EQ(process_stats().misses, misses);
  OK(pinned_free(live));
}

TEST(pools_that_are_destroyed_with_a_pending_block_do_not_pile_up, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  for (uint32_t backing : {PINNED_BACKING_AUTO, PINNED_BACKING_REGISTERED}) {
    for (int job = 0; job < 10; job++) {
      std::optional<ResumeSoon> resume;
      {
        const Pool pool([&](auto &it) { set_backing(it, backing); });
        char *block = pool.acquire(8 * MiB);
        lane.hold_up(), resume.emplace(lane);
        OK(pinned_free_after(block, lane));
      }
      lane.finish();
    }
    // The peak is read, since the statistics themselves collect.
    CHECK_LE(process_stats().peak_held_bytes, 24 * MiB);
    OK(pinned_trim(0, nullptr));
  }
}

TEST(a_short_block_does_not_keep_a_long_region_pinned, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  OK(pinned_free_after(allocate(600 * MiB), lane));
  lane.finish();
  char *dedicated = allocate(256 * MiB);
  OK(pinned_trim(0, nullptr));
  CHECK_EQ(process_stats().held_bytes, 256 * MiB);
  OK(pinned_free(dedicated));

  const Pool pool([](auto &it) { it.flags = PINNED_DEVICE_MAP; });
  char *longest = pool.acquire(400 * MiB);
  pool.release(longest);
  char *small = pool.acquire(100), *similar = pool.acquire(300 * MiB);
  CHECK(similar == longest);
  pool.release(similar);
  CHECK_EQ(pool.trim(), 400 * MiB);
  pool.release(small);
}

TEST(a_tiny_block_does_not_keep_an_idle_region_from_a_longer_one, CUDA) {
  OK(pinned_set_limit(128 * MiB));
  OK(pinned_free(allocate(120 * MiB)));
  char *tiny = allocate(100);
  OK(pinned_free(allocate(125 * MiB)));
  OK(pinned_trim(0, nullptr));
  CHECK_EQ(process_stats().held_bytes, 2 * MiB);
  OK(pinned_free(tiny));
}

TEST(slack_does_not_take_what_the_budget_has_left, CUDA) {
  OK(pinned_set_limit(256 * MiB));
  OK(pinned_free(allocate(40 * MiB)));
  for (char *block : {allocate(65 * MiB), allocate(190 * MiB)}) OK(pinned_free(block));
}

TEST(a_pool_for_other_code_takes_idle_regions_for_its_initial_memory, CUDA) {
  OK(pinned_set_limit(64 * MiB));
  OK(pinned_free(allocate(60 * MiB)));
  OK(try_create([](auto &it) { it.flags = PINNED_DEVICE_MAP, it.initial_bytes = 16 * MiB; }));
}

TEST(anothers_wait_takes_nothing_from_a_pool_whose_acquires_would_fail_meanwhile, CUDA) {
  const Pool bounded([](auto &it) { keeping_nothing(it), it.max_bytes = 8 * MiB; });
  bounded.release(bounded.acquire(8 * MiB));
  OK(pinned_free_sync(allocate(1)));
  CHECK_EQ(bounded.stats().held_bytes, 8 * MiB);
  CHECK_EQ(bounded.trim(), 8 * MiB);
}

TEST(threads_that_need_the_same_idle_regions_are_all_served, CUDA) {
  OK(pinned_set_limit(40 * MiB));
  for (int round = 0; round < 30; round++) {
    std::vector<char *> blocks(19);
    for (char *&block : blocks) block = allocate(2 * MiB);
    for (char *block : blocks) OK(pinned_free(block));
    on_threads(4, [&](int thread) { blocks[thread] = allocate(4 * MiB); });
    for (int thread = 0; thread < 4; thread++) OK(pinned_free(blocks[thread]));
    OK(pinned_trim(0, nullptr));
  }
}

TEST(at_its_limit_a_pool_serves_short_blocks_from_a_long_region, CUDA) {
  const Pool pool([](auto &it) { it.flags = PINNED_DEVICE_MAP, it.max_bytes = 300 * MiB; });
  pool.release(pool.acquire(300 * MiB));
  char *blocks[] = {pool.acquire(100), pool.acquire(290 * MiB)};
  CHECK_EQ(pool.stats().misses, 1);
  for (char *block : blocks) pool.release(block);
}

TEST(at_its_limit_a_pool_for_other_code_trades_idle_regions_only_if_that_helps, CUDA) {
  CHECK(cu::use_gpu());
  Lane spinning;
  for (uint64_t timeout_us : {uint64_t{0}, uint64_t{1}, uint64_t{PINNED_WAIT_FOREVER}}) {
    const FullOfShortRegions pool;
    void *block = nullptr;
    spinning.hold_up();
    pool.release(pool.acquire(4 * MiB));
    REFUSED(pinned_pool_acquire(pool, 49 * MiB, &block), EXHAUSTED, "max_bytes");
    const ResumeSoon resume(spinning);
    OK(acquire_within(pool, 48 * MiB, timeout_us, &block));
    CHECK(resume.happened());
    pool.release(block);
    for (int i = 0; i < 4; i++) pool.release(pool.blocks[i]);
  }
}

TEST(a_small_pool_for_other_code_is_usable_in_full, CUDA) {
  const Pool pool([](auto &it) { it.flags = PINNED_DEVICE_MAP, it.max_bytes = 8 * MiB; });
  char *blocks[] = {pool.acquire(4 * KiB), pool.acquire(8 * MiB - 4 * KiB)};
  CHECK_EQ(pool.stats().in_use_bytes, 8 * MiB);
  for (char *block : blocks) pool.release(block);
}

TEST(at_the_budget_the_default_pool_drops_its_slack_before_it_waits, CUDA) {
  CHECK(cu::use_gpu());
  Lane spinning;
  OK(pinned_set_limit(64 * MiB));
  OK(pinned_free(allocate(20 * MiB)));
  spinning.hold_up();
  OK(pinned_free(allocate(33 * MiB)));
  CHECK_EQ(process_stats().held_bytes, 53 * MiB);
  const ResumeSoon resume(spinning);
  OK(pinned_free(allocate(64 * MiB)));
  CHECK(resume.happened());
}

TEST(threads_that_trade_regions_at_a_limit_are_never_refused_what_fits, CUDA) {
  OK(pinned_set_limit(96 * MiB));
  const Pool pool([](auto &it) { it.flags = PINNED_DEVICE_MAP, it.max_bytes = 48 * MiB, it.keep_bytes = 4 * MiB; });
  on_threads(3, [&](int thread) {
    std::mt19937 random(thread);
    for (int i = 0; i < 100; i++) {
      const size_t size = 1 + random() % (8 * MiB);
      char *block = i % 2 ? pool.acquire(size) : allocate(size);
      block[size - 1] = 1;
      OK(random() % 3 ? pinned_free(block) : pinned_free_sync(block));
    }
  });
}

TEST(a_dedicated_region_that_another_thread_is_giving_back_is_waited_for, NONE) {
  const size_t size = 64 * KiB;
  OK(pinned_set_limit(size));
  char *first = allocate(size, PINNED_SHAREABLE);
  std::future<char *> second;
  os::on("munmap", [&](long *with) {
    if (with[0] != long(first) || second.valid()) return std::nullopt;
    second = std::async(std::launch::async, [&] { return allocate(size, PINNED_SHAREABLE); });
    second.wait_for(100ms);
    return std::nullopt;
  });
  OK(pinned_free(first));
  OK(pinned_free(second.get()));
}

TEST(shareable_regions_that_wait_to_be_unpinned_hold_no_descriptors, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  OK(pinned_free_after(allocate(1, PINNED_SHAREABLE), lane));
  const size_t descriptors = entries_of("/proc/self/fd");
  for (int i = 0; i < 20; i++) OK(pinned_free_after(allocate(1, PINNED_SHAREABLE), lane));
  CHECK_LE(entries_of("/proc/self/fd"), descriptors);
  lane.finish();
  CHECK_EQ(process_stats().free_blocks, 0);
  OK(pinned_trim(0, nullptr));
  CHECK_EQ(process_stats().held_bytes, 0);
}
