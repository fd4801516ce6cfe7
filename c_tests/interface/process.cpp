// Being a good guest: contexts, device resets, fork and exit.
#include "support/gpu.hpp"

#include <dirent.h>

static bool has_context(int device) {
  unsigned flags = 0;
  int active = 0;
  CU(DevicePrimaryCtxGetState(device, &flags, &active));
  return active;
}

static void use_every_backing() {
  static char memory[100];
  for (uint32_t backing : backings()) {
    Pool pool([&](auto &config) { set_backing(config, backing); });
    char *block = pool.acquire(MiB);
    query(block);
    OK(pinned_free_sync(block));
  }
  OK(pinned_register(memory, sizeof memory, 0));
  OK(pinned_unregister(memory));
}

static size_t thread_count() {
  size_t count = 0;
  DIR *tasks = opendir("/proc/self/task");
  while (const dirent *entry = readdir(tasks)) count += entry->d_name[0] != '.';
  closedir(tasks);
  return count;
}

TEST(nothing_happens_at_load_and_no_thread_outlives_a_call, SIM) {
  CHECK_EQ(sim::count("cu"), 0);
  OK(pinned_free(allocate(256 * MiB, PINNED_ZERO)));
  CHECK(eventually([] { return thread_count() == 1; }));
}

TEST(a_process_that_uses_one_gpu_gets_no_context_on_another, SIMS) {
  setenv("SIM_DEVICES", "4", 1);
  CHECK(cu::use_gpu(3));
  use_every_backing();
  on_threads(1, [](int) { use_every_backing(); });
  CHECK(!has_context(0) && !has_context(1) && !has_context(2));
  Pool named([](auto &config) {
    config.gpu_kind = PINNED_GPU_ORDINAL, config.gpu = 1, config.backing = PINNED_BACKING_REGISTERED;
  });
  named.release(named.acquire(1));
  CHECK(!has_context(0) && has_context(1));
}

TEST(mapped_memory_makes_no_context, MODERN) {
  const Pool pool;
  pool.release(pool.acquire(MiB));
  OK(pinned_invalidate());
  CHECK(!has_context(0));
}

TEST(the_callers_context_and_capture_mode_are_left_as_found, CUDA) {
  CU(Init(0));
  for (bool own_context : {false, true}) {
    cu::Handle before = nullptr, after = nullptr;
    if (own_context) CU(CtxCreate(&before, 0, 0));
    int mode = cu::thread_local_mode;
    CU(ThreadExchangeStreamCaptureMode(&mode));
    use_every_backing();
    CU(CtxGetCurrent(&after));
    CU(ThreadExchangeStreamCaptureMode(&mode));
    CHECK(after == before && mode == cu::thread_local_mode);
  }
}

TEST(memory_and_uses_outlive_the_callers_own_context, CUDA) {
  cu::Handle context = nullptr;
  CU(Init(0));
  CU(CtxCreate(&context, 0, 0));
  Lane lane;
  Pool pool([](auto &config) { config.backing = PINNED_BACKING_REGISTERED; });
  char *kept = pool.acquire(MiB), *used = pool.acquire(MiB);
  lane.upload(used, MiB);
  OK(pinned_free_after(used, lane));
  CU(CtxDestroy(context));
  CHECK_EQ(pool.stats().cached_bytes, MiB);
  CHECK(driver_has_pinned(kept));
  OK(pinned_free_sync(kept));
}

TEST(after_a_reset_and_an_invalidate_nothing_stale_is_trusted, CUDA) {
  std::vector<char> memory(64 * KiB);
  for (uint32_t backing : {PINNED_BACKING_AUTO, PINNED_BACKING_REGISTERED, PINNED_BACKING_HOST_ALLOC}) {
    CHECK(cu::use_gpu());
    Lane before;
    Pool pool([&](auto &config) { set_backing(config, backing); });
    char *out = pool.acquire(64 * KiB), *recorded = pool.acquire(2 * MiB);
    pool.release(pool.acquire(64 * KiB));
    OK(pinned_record_use(recorded, before));
    OK(pinned_free_after(pool.acquire(64 * KiB), before));
    OK(pinned_free_after(allocate(100, PINNED_WRITE_COMBINED), before));
    OK(pinned_register(memory.data(), memory.size(), 0));

    CU(DevicePrimaryCtxReset(0));
    if (query(out).backing != PINNED_BACKING_MAPPED) CHECK_EQ(query(out).backing, PINNED_BACKING_PAGEABLE);
    if (backing == PINNED_BACKING_HOST_ALLOC) REFUSED(pinned_memset(out, 0, 1), INVALID_ARGUMENT, "device reset");
    // An old driver cannot tell a new context from the one before, so there the invalidate has to come first.
    if (!machine_is("old")) CHECK(cu::use_gpu()), pool.stats();
    OK(pinned_invalidate());
    OK(pinned_register(memory.data(), memory.size(), 0));

    CHECK(cu::use_gpu());
    Lane after;
    for (char *block : {pool.acquire(64 * KiB), pool.acquire(2 * MiB), allocate(100, PINNED_WRITE_COMBINED)}) {
      CHECK(block != out && block != recorded && driver_has_pinned(block));
      round_trip(block, query(block).size);
      OK(pinned_free_after(block, after));
    }
    CHECK(driver_has_pinned(memory.data()));
    OK(pinned_unregister(memory.data()));
    pool.release(out);
    pool.release(recorded);
    after.finish();
    OK(pinned_trim(0, nullptr));
    CHECK_EQ(process_stats().held_bytes, 0);
  }
}

TEST(a_child_forked_amid_allocations_gets_forked_and_never_hangs, ANY) {
  Pool pool;
  char *block = pool.acquire(100);
  pool.release(pool.acquire(100));
  std::atomic<bool> done = false;
  on_threads(1, [&](int) {
    std::thread busy([&] {
      for (size_t i = 0; !done; i++) pool.release(pool.acquire(256 << i % 16)), process_stats();
    });
    OK(pinned_free(allocate(100)));
    for (int i = 0; i < 20; i++)
      passes_in_child([&] {
        void *refused = nullptr;
        pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
        for (pinned_status_t status : {pinned_alloc(100, 0, &refused), pinned_pool_acquire(pool, 100, &refused),
                                       pinned_stats(&stats), pinned_trim(0, nullptr), pinned_register(&stats, 8, 0),
                                       pinned_record_use(block, nullptr), pinned_set_limit(1)})
          REFUSED(status, FORKED, "forked");
        for (pinned_status_t status : {pinned_free(block), pinned_free_sync(block), pinned_free_after(block, nullptr),
                                       pinned_pool_release(pool, block), pinned_pool_destroy(pool)})
          OK(status);
        // A real driver's own exit handlers are not meant for a forked child.
        if (machine_is("gpu")) std::_Exit(0);
      });
    done = true;
    busy.join();
  });
  pool.release(block);
}

TEST(our_registered_regions_are_kept_from_a_child_and_the_callers_are_not, CUDA) {
  std::vector<char> memory(MiB, 7);
  OK(pinned_register(memory.data(), MiB, 0));
  char *dedicated = allocate(256 * MiB);
  const size_t resident = process_bytes("VmRSS");
  passes_in_child([&] {
    CHECK_LE(process_bytes("VmRSS"), resident - 250 * MiB);
    CHECK_EQ(std::count(memory.begin(), memory.end(), 7), MiB);
    std::_Exit(0);
  });
  OK(pinned_free(dedicated));
  OK(pinned_unregister(memory.data()));
}

TEST(a_child_forked_before_first_use_works_fully, ANY) {
  OK(pinned_set_log_callback(nullptr, nullptr));
  OK(pinned_set_limit(GiB));
  OK(pinned_free(nullptr));
  passes_in_child([] {
    char *block = allocate(MiB);
    CHECK_EQ(query(block).backing, allocation_backing());
    round_trip(block, MiB);
    OK(pinned_free(block));
  });
}

// Frees in every way when it is destroyed.
struct Farewell {
  cu::Stream stream = nullptr;
  std::vector<void *> blocks;
  void arm(Lane &lane) {
    stream = lane;
    for (size_t size : {size_t{100}, size_t{100}, 4 * MiB, 4 * MiB}) {
      lane.upload(blocks.emplace_back(allocate(size)), 100);
      OK(pinned_record_use(blocks.back(), lane));
    }
  }
  ~Farewell() {
    for (size_t i = 0; i < blocks.size(); i++) {
      if (i % 2) OK(pinned_free(blocks[i]));
      // This one fails, safely, if the driver has shut down.
      else if (pinned_free_after(blocks[i], stream) != PINNED_OK)
        CHECK(std::strstr(pinned_last_error(), "quarantined"));
    }
    if (!blocks.empty()) REFUSED(pinned_free(blocks[0]), DOUBLE_FREE, "already released");
  }
};

TEST(frees_from_destructors_and_atexit_with_copies_pending_are_silent, CUDA) {
  passes_in_child([] {
    // These are made before the library is first used, so they are destroyed after its own thread-locals.
    static Farewell in_static_destructor, *in_atexit = new Farewell;
    thread_local Farewell in_main_thread;
    std::atexit([] { delete in_atexit; });
    CHECK(cu::use_gpu());
    Lane lane;
    // The real driver waits for its streams at exit, so there the copies are only slow.
    is_simulated() ? lane.hold_up()
                   : CU(LaunchHostFunc(lane, [](void *) { std::this_thread::sleep_for(300ms); }, nullptr));
    on_threads(1, [&](int) {
      thread_local Farewell in_thread_exit;
      CHECK(cu::use_gpu());
      in_thread_exit.arm(lane);
    });
    CHECK_EQ(process_stats().in_use_blocks, 0);
    for (Farewell *farewell : {&in_static_destructor, in_atexit, &in_main_thread}) farewell->arm(lane);
  });
}

TEST(the_end_of_a_thread_makes_no_driver_call, SIM) {
  CHECK(cu::use_gpu());
  Lane lane;
  uint64_t calls = 0;
  on_threads(1, [&](int) {
    OK(pinned_free(allocate(100)));
    OK(pinned_free_after(allocate(4 * KiB), lane));
    calls = sim::count("cu");
  });
  CHECK_EQ(sim::count("cu"), calls);
}

TEST(an_invalidate_with_no_pool_still_forgets_stale_events, CUDA) {
  for (int life = 0; life < 2; life++) {
    CHECK(cu::use_gpu());
    Lane lane;
    {
      Pool pool;
      OK(pinned_free_after(pool.acquire(100), lane));
      lane.finish();
      CHECK_EQ(pool.stats().pending_bytes, 0);
    }
    CU(DevicePrimaryCtxReset(0));
    OK(pinned_invalidate());
  }
}
