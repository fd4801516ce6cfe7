// What a dump holds. Every dump that a test takes is also checked against its own sums.
#include "support/dump.hpp"
#include "support/gpu.hpp"

#include <unistd.h>

static const Json &block_at(const Json &pool, const void *block) {
  return pool["blocks"].with("address", address_of(block));
}

static void check_same(const Json &dumped, const pinned_stats_t &stats) {
  const char *names[] = {"held_bytes",
                         "in_use_bytes",
                         "cached_bytes",
                         "pending_bytes",
                         "quarantined_bytes",
                         "peak_held_bytes",
                         "peak_in_use_bytes",
                         "limit_bytes",
                         "requested_bytes",
                         "registered_bytes",
                         "pageable_bytes",
                         "graph_bytes",
                         "largest_free_bytes",
                         "in_use_blocks",
                         "free_blocks",
                         "hits",
                         "misses",
                         "failures",
                         "waits",
                         "served_bytes",
                         "driver_ns"};
  uint64_t values[1 + std::size(names)];
  static_assert(sizeof values == sizeof stats, "a new statistic belongs in the dump too");
  std::memcpy(values, &stats, sizeof stats);
  for (size_t place = 0; place < std::size(names); place++) {
    in_case(names[place]);
    CHECK_EQ(dumped.number(names[place]), values[1 + place]);
  }
}

TEST(a_dump_before_first_use_is_empty_and_loads_no_driver, ANY) {
  const bool was_loaded = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  const Json dump = take_dump();
  CHECK(dump["pools"].items.empty() && dump["registrations"].items.empty() && dump["devices"].items.empty());
  CHECK(dump["library"].text == pinned_version_string());
  CHECK_EQ(dump.number("pid"), getpid());
  CHECK_LE(std::labs(long(dump.number("unix_time_ms") / 1000) - time(nullptr)), 60);
  CHECK_EQ(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) != nullptr, was_loaded);
}

TEST(a_dump_lists_every_block_and_agrees_with_the_statistics, ANY) {
  OK(pinned_set_limit(GiB));
  for (uint32_t backing : backings()) {
    Pool pool([&](auto &config) { set_backing(config, backing), config.max_bytes = 256 * MiB; });
    std::vector<std::pair<char *, size_t>> blocks;
    for (size_t size = 1; size < 20 * MiB; size = 3 * size + 1) {
      blocks.emplace_back(pool.acquire(size), size);
      pool.release(pool.acquire(size));
    }
    const Json dump = take_dump(), &dumped = dump["pools"].with("id", address_of(pool));
    CHECK(dumped["name"].text == "null" && dumped["kind"].text == "mixed" && dumped["status"].text == "open");
    check_same(dumped["stats"], pool.stats());
    check_same(dump["stats"], process_stats());
    CHECK_EQ(dumped["stats"].number("in_use_blocks"), blocks.size());
    const char *words[] = {"", "mapped", "registered", "host_alloc", "os_locked", "pageable"};
    const pinned_info_t first = query(blocks[0].first);
    const Json &region = dumped["regions"].with("address", address_of(first.region_base));
    CHECK(region["backing"].text == words[first.backing / PINNED_BACKING_MAPPED]);
    for (auto [block, size] : blocks) CHECK_EQ(block_at(dumped, block).number("requested"), size);
    for (auto [block, size] : blocks) pool.release(block);
  }
}

TEST(a_dump_tells_pending_graph_and_quarantined_blocks_apart_without_waiting, CUDA) {
  Pool pool;
  char *lost = pool.acquire(4 * MiB), *captured = pool.acquire(2 * MiB), *busy = pool.acquire(MiB);
  REFUSED(pinned_free_after(lost, nullptr), CUDA, "quarantined");
  CHECK(cu::use_gpu());
  Lane held, capturing;
  held.hold_up();
  OK(pinned_free_after(busy, held));
  cu::Handle graph = nullptr;
  CU(StreamBeginCapture(capturing, cu::global_mode));
  capturing.upload(captured, MiB);
  OK(pinned_free_after(captured, capturing));
  const Json dump = take_dump(), &dumped = dump["pools"].at(0);
  CU(StreamEndCapture(capturing, &graph));
  CHECK(held.is_busy());
  CHECK(block_at(dumped, busy)["state"].text == "pending");
  CHECK(block_at(dumped, captured)["state"].text == "graph");
  CHECK(block_at(dumped, lost)["state"].text == "quarantined");
  check_same(dumped["stats"], pool.stats());
  held.finish();
  CHECK_EQ(take_dump()["stats"].number("pending_bytes"), 2 * MiB);
}

TEST(a_dump_shows_slots_oversize_blocks_and_what_a_destroyed_pool_still_holds, ANY) {
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  config.block_size = MiB, config.initial_blocks = 4, config.max_blocks = 8;
  pinned_pool_t *pool = nullptr;
  void *slot = nullptr, *oversize = nullptr;
  OK(pinned_pool_create(&config, &pool));
  OK(pinned_pool_acquire(pool, 10, &slot));
  OK(pinned_pool_acquire(pool, 2 * MiB, &oversize));
  OK(pinned_pool_close(pool));
  const Json closed = take_dump()["pools"].at(0);
  CHECK(closed["kind"].text == "slots" && closed["status"].text == "closed");
  CHECK(closed.number("block_size") == MiB && closed.number("max_blocks") == 8);
  CHECK(closed["regions"].with("address", address_of(oversize))["role"].text == "oversize");
  CHECK(block_at(closed, slot).number("size") == MiB && block_at(closed, slot).number("requested") == 10);
  OK(pinned_pool_destroy(pool));
  const Json destroyed = take_dump()["pools"].at(0);
  CHECK(destroyed["status"].text == "destroyed" && destroyed["stats"].number("in_use_blocks") == 2);
  for (const Json &region : destroyed["regions"].items) CHECK(region["role"].text == "retired");
}

TEST(a_dump_shows_registrations_dedicated_regions_and_device_buffers, CUDA) {
  char *own = map_untouched(MiB), *dedicated = allocate(MiB, PINNED_SHAREABLE);
  OK(pinned_register(own + 1, 5000, PINNED_READ_ONLY));
  pinned_device_buffer_t buffer = PINNED_INIT(pinned_device_buffer_t);
  pinned_stats_t on_gpu = PINNED_INIT(pinned_stats_t);
  OK(pinned_device_alloc(0, 3 * MiB, &buffer));
  OK(pinned_device_stats(0, &on_gpu));
  const Json dump = take_dump(), &registration = dump["registrations"].with("address", address_of(own + 1));
  CHECK(registration.number("size") == 5000 && registration["read_only"].text == "true");
  CHECK(registration["backing"].text == "registered");
  const Json &pool = dump["pools"].with("kind", "dedicated");
  CHECK(pool["status"].text == "open" && block_at(pool, dedicated)["state"].text == "in_use");
  check_same(dump["devices"].with("gpu", "0")["stats"], on_gpu);
}

TEST(a_dump_shows_what_the_checking_mode_holds_back, NO_GPU) {
  setenv("PINNED_CHECK", "1", 1);
  Pool pool;
  char *block = pool.acquire(1000);
  pool.release(block);
  CHECK(block_at(take_dump()["pools"].at(0), block)["state"].text == "withheld");
}

TEST(a_dump_adds_up_while_a_pool_grows_and_shrinks, NONE) {
  Pool pool;
  pool.acquire(1);
  // The growth extends this free range, and so has claimed it.
  const uint64_t claimed = pool.stats().cached_bytes;
  static Json growing;
  os::on("mlock", [](long *) { return growing = take_dump(), std::nullopt; });
  pool.acquire(4 * MiB);
  CHECK_EQ(growing["pools"].at(0)["blocks"].with("state", "withheld").number("size"), claimed);

  static Json shrinking;
  Pool watched([](auto &config) {
    config.flags = PINNED_TRANSPORT, config.initial_bytes = 4 * MiB;
    config.region_callback = [](uint32_t, const pinned_descriptor_t *, void *) { return shrinking = take_dump(), 0; };
  });
  watched.trim();
  CHECK_EQ(shrinking["pools"].at(1).number("leaving_bytes"), 4 * MiB);
}

TEST(a_dump_keeps_a_name_of_any_bytes_as_text, NONE) {
  Pool pool([](auto &config) { config.name = "a \"\\</script>&\n\x1b\x7f\xff\xe2\x80\xa8\xf0\x9f\x93\x8c"; });
  CHECK(take_dump()["pools"].at(0)["name"].text ==
        R"(a \u0022\u005c\u003c/script\u003e\u0026\u000a\u001b\u007f\ufffd\u2028\ud83d\udccc)");
}

TEST(no_number_in_a_dump_is_too_large_for_a_double, NONE) {
  OK(pinned_set_limit(SIZE_MAX));
  CHECK_EQ(take_dump()["stats"].number("limit_bytes"), (1ull << 53) - 1);
}

TEST(every_dump_adds_up_while_other_threads_work, ANY) {
  const bool gpu = cu::use_gpu();
  Pool mixed([](auto &config) { config.keep_bytes = 4 * MiB; }),
      slots([](auto &config) { config.block_size = 64 * KiB; });
  std::atomic<int> dumps = 0;
  on_threads(4, [&](int thread) {
    if (thread == 0) {
      for (; dumps < 200; dumps++) take_dump(), std::this_thread::sleep_for(1ms);
      return;
    }
    cu::Stream stream = nullptr;
    if (gpu) CHECK(cu::use_gpu()), CU(StreamCreate(&stream, cu::non_blocking));
    std::mt19937 random(thread);
    std::vector<char *> blocks(32);
    char *own = map_untouched(4 * KiB);
    while (dumps < 200) {
      char *&block = blocks[random() % blocks.size()];
      OK(random() % 2 ? pinned_free(block) : pinned_free_after(block, stream));
      block =
          random() % 2 ? mixed.acquire(1 + random() % (1 << random() % 23)) : slots.acquire(1 + random() % (70 * KiB));
      switch (random() % 400) {
      case 0:
        mixed.trim(), slots.trim();
        break;
      case 1:
        OK(pinned_pool_invalidate(mixed));
        break;
      case 2:
        OK(try_create([](auto &config) { config.initial_bytes = MiB; }));
        break;
      case 3:
        OK(pinned_register(own, 100, 0)), OK(pinned_unregister(own));
        break;
      }
    }
    for (char *block : blocks) OK(pinned_free(block));
  });
  CHECK_EQ(take_dump()["stats"].number("in_use_bytes"), 0);
}

// The sample is what the first release wrote. Later releases may add to it, and may take nothing away.
TEST(a_dump_has_every_field_of_the_first_sample, SIM) {
  Pool pool;
  pool.acquire(1);
  OK(pinned_register(map_untouched(MiB), MiB, 0));
  OK(pinned_device_set_limits(0, GiB, 0));
  const std::string here = __FILE__;
  const std::function<void(const Json &, const Json &)> compare = [&](const Json &old, const Json &now) {
    for (const std::string &name : old.names) compare(old[name], now[name]);
    if (old.names.empty() && !old.items.empty()) compare(old.at(0), now.at(0));
  };
  compare(read_dump(contents_of(here.substr(0, here.rfind('/')) + "/../fixtures/dump-v1.json")), take_dump());
}
