// Where the driver cannot be asked: after failures, with no context, and in stream callbacks.
#include "support/gpu.hpp"

TEST(a_default_stream_with_no_context_gives_an_error_and_quarantine, CUDA) {
  Pool pool;
  char *released = pool.acquire(MiB), *marked = pool.acquire(MiB);
  REFUSED(pinned_free_after(released, nullptr), CUDA, "needs a current context");
  REFUSED(pinned_record_use(marked, cu::per_thread), CUDA, "marked for quarantine");
  REFUSED(pinned_wait(marked, PINNED_WAIT_FOREVER), CUDA, "cannot be followed");
  pool.release(marked);
  pool.trim();
  CHECK_EQ(pool.stats().quarantined_bytes, 2 * MiB);
  OK(pinned_pool_invalidate(pool));
  CHECK_EQ(pool.stats().held_bytes, 0);
}

TEST(a_release_works_inside_a_stream_callback, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  {
    Pool pool([](auto &config) { config.keep_bytes = PINNED_KEEP_NONE; });
    for (char *block : {pool.acquire(100), pool.acquire(8 * MiB), allocate(100), allocate(256 * MiB)}) {
      OK(pinned_record_use(block, lane));
      CU(LaunchHostFunc(lane, [](void *block) { OK(pinned_free(block)); }, block));
    }
    CU(LaunchHostFunc(lane, [](void *block) { OK(pinned_free(block)); }, pool.acquire(8 * MiB)));
    CU(StreamSynchronize(lane));
    CHECK_EQ(process_stats().cached_bytes, process_stats().held_bytes);
  }
  OK(pinned_trim(0, nullptr));
  CHECK_EQ(process_stats().held_bytes, 0);
}

TEST(a_use_that_cannot_be_recorded_ends_in_quarantine, SIMS) {
  CHECK(cu::use_gpu());
  Lane lane;
  for (const char *call : {"cuEventCreate", "cuEventRecord", "cuStream"}) {
    Pool pool([](auto &config) { config.block_size = MiB, config.max_blocks = 2; });
    sim::fail(call, cu::unknown);
    REFUSED(pinned_pool_release_after(pool, pool.acquire(1), lane), CUDA, "released, but quarantined");
    CHECK_EQ(pinned_last_cuda_error(), cu::unknown);
    char *marked = pool.acquire(1);
    REFUSED(pinned_record_use(marked, lane), CUDA, call);
    sim::heal();
    OK(pinned_pool_release_after(pool, marked, lane));
    CU(StreamSynchronize(lane));
    void *refused = nullptr;
    REFUSED(acquire_within(pool, 1, PINNED_WAIT_FOREVER, &refused), EXHAUSTED, "2 MiB in quarantine");
    CHECK_EQ(pool.stats().quarantined_bytes, 2 * MiB);
  }
}

TEST(a_gpu_fault_quarantines_and_ends_every_wait, SIMS) {
  CHECK(cu::use_gpu());
  Lane lane;
  Pool pool([](auto &config) { config.block_size = MiB, config.max_blocks = 2; });
  char *watched = allocate(100), *unwatched = allocate(MiB), *out = pool.acquire(1);
  lane.hold_up();
  OK(pinned_record_use(watched, lane));
  OK(pinned_pool_release_after(pool, pool.acquire(1), lane));
  on_threads(4, [&](int thread) {
    void *refused = nullptr;
    if (thread < 2) REFUSED(acquire_within(pool, 1, PINNED_WAIT_FOREVER, &refused), CUDA, "quarantine");
    if (thread == 2) REFUSED(pinned_wait(watched, PINNED_WAIT_FOREVER), CUDA, "ILLEGAL_ADDRESS");
    if (thread == 3) CHECK(eventually([&] { return pool.stats().waits == 2; })), sim::fault_gpu();
  });
  REFUSED(pinned_free_sync(unwatched), CUDA, "quarantined");
  REFUSED(pinned_record_use(out, lane), CUDA, "marked for quarantine");
  OK(pinned_pool_invalidate(pool));
  CHECK_EQ(process_stats().quarantined_bytes, 2 * MiB);

  lane.resume();
  CU(DevicePrimaryCtxReset(0));
  OK(pinned_invalidate());
  pool.release(out);
  CHECK_EQ(process_stats().quarantined_bytes, 0);
  for (char *slot : {pool.acquire(1), pool.acquire(1)}) pool.release(slot);
}

TEST(a_wait_inside_a_stream_callback_fails_instead_of_hanging, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  char *block = allocate(100);
  OK(pinned_record_use(block, lane));
  CU(LaunchHostFunc(
      lane, [](void *block) { REFUSED(pinned_wait(block, PINNED_WAIT_FOREVER), UNSUPPORTED, "callback"); }, block));
  CU(StreamSynchronize(lane));
}
