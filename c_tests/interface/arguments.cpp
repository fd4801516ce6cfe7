// Bad input gets its own status and a message that names the cause, and changes nothing.
#include "support/test.hpp"

static void *const untouched = reinterpret_cast<void *>(0x1234);

static void check_nothing_happened() {
  if (is_simulated()) CHECK_EQ(sim::count("cu"), 0);
  CHECK_EQ(process_stats().peak_held_bytes, 0);
}

static const size_t huge_sizes[] = {SIZE_MAX, SIZE_MAX - 255, SIZE_MAX - 4095, SIZE_MAX - 2 * MiB, SIZE_MAX / 2 + 1};

TEST(sizes_that_overflow_are_refused_before_any_driver_call, ANY) {
  static char buffer[16];
  for (size_t size : huge_sizes) {
    REFUSED(try_allocate(size, [](auto &) {}), TOO_LARGE, "more than any machine");
    REFUSED(pinned_register(buffer, size, 0), INVALID_ARGUMENT, "more than any machine");
    REFUSED(try_create([&](auto &config) { config.initial_bytes = size; }), INVALID_ARGUMENT, "initial_bytes");
    REFUSED(try_create([&](auto &config) { config.block_size = size; }), INVALID_ARGUMENT, "block_size");
    REFUSED(try_create([&](auto &config) { config.block_size = 4096, config.initial_blocks = size; }), INVALID_ARGUMENT,
            "initial_blocks");
  }
  REFUSED(pinned_register(reinterpret_cast<void *>(UINTPTR_MAX - 10), 100, 0), INVALID_ARGUMENT, "end of memory");
  check_nothing_happened();
}

TEST(a_pool_refuses_sizes_that_overflow_and_takes_them_as_limits, ANY) {
  for (size_t size : huge_sizes) {
    Pool mixed([&](auto &config) { config.max_bytes = config.keep_bytes = size; });
    Pool slots([&](auto &config) { config.block_size = 4096, config.max_blocks = config.max_bytes = size; });
    for (const Pool *pool : {&mixed, &slots}) {
      void *block = untouched;
      REFUSED(pinned_pool_acquire(*pool, size, &block), TOO_LARGE, "more than any machine");
      CHECK(block == nullptr);
      REFUSED(pinned_pool_reserve(*pool, size), TOO_LARGE, "more than any machine");
      pool->release(pool->acquire(100));
    }
  }
}

TEST(bad_options_are_refused_before_any_driver_call, ANY) {
  for (size_t alignment : {size_t{3}, size_t{257}, 2 * GiB, SIZE_MAX})
    REFUSED(try_allocate(1, [&](auto &options) { options.alignment = alignment; }), INVALID_ARGUMENT, "alignment");
  REFUSED(try_allocate(1, [](auto &options) { options.backing = 3; }), INVALID_ARGUMENT, "backing");
  REFUSED(try_allocate(1, [](auto &options) { options.block_size = 2; }), INVALID_ARGUMENT, "block_size");
  REFUSED(try_allocate(1, [](auto &options) { options.gpu = 1; }), INVALID_ARGUMENT, "gpu_kind");
  REFUSED(try_allocate(1, [](auto &options) { options.gpu_kind = 9; }), INVALID_ARGUMENT, "gpu_kind");
  REFUSED(try_allocate(1, [](auto &it) { it.gpu_kind = PINNED_GPU_ORDINAL, it.gpu = -1; }), INVALID_ARGUMENT,
          "negative");
  REFUSED(try_allocate(1, [](auto &it) { it.flags = PINNED_WRITE_COMBINED, it.backing = PINNED_BACKING_MAPPED; }),
          INVALID_ARGUMENT, "PINNED_WRITE_COMBINED");
  REFUSED(try_allocate(1, [](auto &it) { it.flags = PINNED_REQUIRE_CUDA, it.backing = PINNED_BACKING_PAGEABLE; }),
          INVALID_ARGUMENT, "contradicts");
  REFUSED(try_create([](auto &it) { it.max_blocks = 4; }), INVALID_ARGUMENT, "block_size is 0");
  REFUSED(try_create([](auto &it) { it.max_bytes = 100; }), INVALID_ARGUMENT, "one page");
  REFUSED(try_create([](auto &it) { it.max_bytes = MiB, it.initial_bytes = MiB + 1; }), INVALID_ARGUMENT,
          "initial_bytes");
  REFUSED(try_create([](auto &it) { it.max_bytes = MiB, it.block_size = MiB + 1; }), INVALID_ARGUMENT, "block_size");
  REFUSED(try_create([](auto &it) { it.block_size = 1, it.initial_blocks = 3, it.max_blocks = 2; }), INVALID_ARGUMENT,
          "above max_blocks");
  check_nothing_happened();
}

TEST(a_flag_that_does_not_apply_is_refused, ANY) {
  static char buffer[16];
  const uint32_t always = PINNED_PORTABLE | PINNED_DEVICE_MAP, fallbacks = PINNED_ALLOW_PAGEABLE | PINNED_REQUIRE_CUDA;
  const uint32_t kinds = PINNED_WRITE_COMBINED | PINNED_SHAREABLE | PINNED_INHERIT | PINNED_PAGEABLE_AT_LIMIT;
  void *block = nullptr;
  for (uint32_t flag = 1; flag != 0; flag <<= 1) {
    in_case("flag " + std::to_string(flag));
    if (!(flag & (always | fallbacks | kinds | PINNED_ZERO | PINNED_CURRENT_CONTEXT)))
      REFUSED(pinned_alloc(1, flag, &block), INVALID_ARGUMENT, "flags");
    if (!(flag & (always | fallbacks | PINNED_READ_ONLY | PINNED_CURRENT_CONTEXT)))
      REFUSED(pinned_register(buffer, sizeof buffer, flag), INVALID_ARGUMENT, "flags");
    if (!(flag & (always | fallbacks | kinds | PINNED_TRANSPORT)))
      REFUSED(try_create([&](auto &config) { config.flags = flag; }), INVALID_ARGUMENT,
              flag == PINNED_NO_OVERSIZE ? "block_size is 0" : "flags");
  }
  for (uint32_t backing : {PINNED_BACKING_MAPPED, PINNED_BACKING_HOST_ALLOC, PINNED_BACKING_PAGEABLE})
    REFUSED(pinned_alloc(1, backing, &block), INVALID_ARGUMENT, "backing field");
  check_nothing_happened();

  Pool pool;
  pinned_acquire_options_t options = PINNED_INIT(pinned_acquire_options_t);
  options.flags = PINNED_WRITE_COMBINED;
  REFUSED(pinned_pool_acquire_with(pool, 1, &options, &block), INVALID_ARGUMENT,
          "PINNED_WRITE_COMBINED does not apply");
}

TEST(nulls_are_refused_and_empty_requests_succeed, ANY) {
  void *block = untouched;
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  pinned_info_t info = PINNED_INIT(pinned_info_t);
  size_t released = 1;
  REFUSED(pinned_alloc(1, 0, nullptr), INVALID_ARGUMENT, "out is NULL");
  REFUSED(pinned_alloc_with(1, nullptr, nullptr), INVALID_ARGUMENT, "out is NULL");
  REFUSED(pinned_pool_create(nullptr, nullptr), INVALID_ARGUMENT, "out is NULL");
  REFUSED(pinned_stats(nullptr), INVALID_ARGUMENT, "out is NULL");
  REFUSED(pinned_query(&block, nullptr), INVALID_ARGUMENT, "out is NULL");
  REFUSED(pinned_query(nullptr, &info), INVALID_ARGUMENT, "ptr is NULL");
  REFUSED(pinned_register(nullptr, 1, 0), INVALID_ARGUMENT, "ptr is NULL");
  REFUSED(pinned_memset(nullptr, 0, 1), INVALID_ARGUMENT, "ptr is NULL");
  for (pinned_status_t status :
       {pinned_pool_acquire(nullptr, 1, &block), pinned_pool_acquire_with(nullptr, 1, nullptr, &block),
        pinned_pool_release(nullptr, &block), pinned_pool_reserve(nullptr, 1), pinned_pool_trim(nullptr, 0, &released),
        pinned_pool_close(nullptr), pinned_pool_invalidate(nullptr), pinned_pool_stats(nullptr, &stats),
        pinned_pool_reset_peaks(nullptr)})
    REFUSED(status, INVALID_ARGUMENT, "pool is NULL");
  CHECK(block == nullptr && released == 0);

  CHECK(allocate(0, PINNED_ZERO) == nullptr);
  OK(pinned_free(nullptr));
  OK(pinned_register(nullptr, 0, 0));
  OK(pinned_unregister(nullptr));
  OK(pinned_pool_destroy(nullptr));
  check_nothing_happened();
  Pool pool;
  CHECK(pool.acquire(0) == nullptr);
  pool.release(nullptr);
}

TEST(short_structs_are_refused, ANY) {
  for (size_t size : {size_t{0}, sizeof(size_t), size_t{31}, SIZE_MAX}) {
    REFUSED(try_create([&](auto &config) { config.struct_size = size; }), INVALID_ARGUMENT,
            "PINNED_INIT(pinned_pool_config_t)");
    REFUSED(try_allocate(1, [&](auto &options) { options.struct_size = size; }), INVALID_ARGUMENT, "struct_size");
    pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
    stats.struct_size = size, stats.held_bytes = 77;
    REFUSED(pinned_stats(&stats), INVALID_ARGUMENT, "struct_size");
    CHECK(stats.struct_size == size && stats.held_bytes == 77);
  }
  check_nothing_happened();
}

TEST(a_newer_programs_structs_work_while_their_tail_is_zero, ANY) {
  struct {
    pinned_pool_config_t known = PINNED_INIT(pinned_pool_config_t);
    uint64_t tail[2] = {0, 1};
  } config;
  config.known.struct_size = sizeof config;
  config.known.max_bytes = 4 * MiB;
  pinned_pool_t *pool = nullptr;
  REFUSED(pinned_pool_create(&config.known, &pool), INVALID_ARGUMENT, "newer release");
  config.tail[1] = 0;
  OK(pinned_pool_create(&config.known, &pool));

  struct {
    pinned_stats_t known = PINNED_INIT(pinned_stats_t);
    uint64_t tail = 77;
  } stats;
  stats.known.struct_size = sizeof stats;
  OK(pinned_pool_stats(pool, &stats.known));
  CHECK(stats.known.struct_size == sizeof stats.known && stats.known.limit_bytes == 4 * MiB && stats.tail == 77);
  OK(pinned_pool_destroy(pool));
}

TEST(each_bad_release_has_its_own_status_and_damages_nothing, ANY) {
  Pool pool, other([](auto &config) { config.name = "other"; });
  for (size_t size : {size_t{600}, 64 * KiB, 5 * MiB}) {
    in_case(std::to_string(size));
    char *before = pool.acquire(size), *block = pool.acquire(size), *after = pool.acquire(size);
    fill(block, size, 1);
    for (size_t offset : {size_t{1}, size_t{256}, size / 512 * 256, size - 1}) {
      REFUSED(pinned_free(block + offset), INNER_POINTER, "by its start");
      REFUSED(pinned_pool_release(pool, block + offset), INNER_POINTER, "by its start");
    }
    REFUSED(pinned_pool_release(other, block), WRONG_POOL, "pool \"other\"");
    std::vector<char> foreign(size);
    for (void *pointer : {static_cast<void *>(foreign.data()), untouched, reinterpret_cast<void *>(UINTPTR_MAX - 255)})
      REFUSED(pinned_free(pointer), UNKNOWN_POINTER, "no block");
    REFUSED(pinned_unregister(block), UNKNOWN_POINTER, "pinned_free");
    CHECK(holds(block, size, 1));
    pool.release(block);
    REFUSED(pinned_free(block), DOUBLE_FREE, "already released");
    CHECK_EQ(pool.stats().in_use_blocks, 2);
    REFUSED(pinned_pool_release(pool, block), DOUBLE_FREE, "already released");
    char *first = pool.acquire(size), *second = pool.acquire(size);
    CHECK(first != second);
    for (char *each : {before, after, first, second}) OK(pinned_free(each));
  }
}

TEST(of_threads_that_free_one_block_exactly_one_wins, ANY) {
  Pool pool;
  std::vector<char *> blocks(20000);
  for (size_t i = 0; i < blocks.size(); i++) blocks[i] = pool.acquire(i % 1000 ? 512 : 2 * MiB);
  std::vector<std::atomic<int>> wins(blocks.size());
  on_threads(4, [&](int) {
    for (size_t i = 0; i < blocks.size(); i++) {
      const pinned_status_t status = pinned_free(blocks[i]);
      if (status == PINNED_OK)
        wins[i]++;
      else
        REFUSED(status, DOUBLE_FREE, "");
    }
  });
  for (auto &count : wins) CHECK_EQ(count, 1);
  CHECK_EQ(pool.stats().in_use_bytes, 0);
}

TEST(the_last_error_belongs_to_its_thread, ANY) {
  REFUSED(pinned_alloc(1, 0, nullptr), INVALID_ARGUMENT, "out is NULL");
  on_threads(1, [](int) {
    CHECK_EQ(std::strlen(pinned_last_error()), 0);
    REFUSED(pinned_free(untouched), UNKNOWN_POINTER, "0x1234");
  });
  CHECK(std::strstr(pinned_last_error(), "out is NULL"));
  for (pinned_status_t status = PINNED_OK; status <= PINNED_ERR_INTERNAL; status++)
    CHECK(std::string(pinned_status_name(status)).rfind("PINNED_", 0) == 0);
  CHECK(std::string(pinned_status_name(-1)) == "unknown status");
}
