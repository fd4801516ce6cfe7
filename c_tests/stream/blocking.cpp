// The calls that wait for the GPU do, and the others do not.
#include "support/gpu.hpp"

TEST(a_wait_ends_with_the_recorded_uses_or_its_timeout, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  char *block = allocate(MiB);
  OK(pinned_wait(block, 0));
  lane.hold_up();
  OK(pinned_record_use(block, lane));
  REFUSED(pinned_wait(block + 5, 0), TIMEOUT, "still uses it");
  const auto start = std::chrono::steady_clock::now();
  REFUSED(pinned_wait(block, 20000), TIMEOUT, "20ms");
  CHECK(std::chrono::steady_clock::now() - start >= 20ms);
  const ResumeSoon resume(lane);
  OK(pinned_wait(block, PINNED_WAIT_FOREVER));
  CHECK(resume.happened());
  OK(pinned_free(block));
}

TEST(free_sync_waits_for_copies_that_nobody_recorded, CUDA) {
  setenv("SIM_DEVICES", "2", 1);
  CHECK(cu::use_gpu(is_simulated()));
  Lane lane;
  for (bool from_thread_without_context : {false, true}) {
    char *block = allocate(MiB);
    fill(block, MiB, from_thread_without_context);
    lane.hold_up();
    lane.upload(block, MiB);
    const ResumeSoon resume(lane);
    auto release = [&](int) { OK(pinned_free_sync(block)); };
    from_thread_without_context ? on_threads(1, release) : release(0);
    CHECK(resume.happened() && !lane.is_busy());
    CHECK(lane.received(MiB, from_thread_without_context));
  }
  CHECK_EQ(process_stats().cached_bytes, process_stats().held_bytes);
}

TEST(a_registered_range_outlasts_its_recorded_uses, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  std::vector<char> memory(MiB);
  fill(memory.data(), MiB, 1);
  OK(pinned_register(memory.data(), MiB, 0));
  lane.hold_up();
  lane.upload(memory.data(), MiB);
  OK(pinned_record_use(memory.data() + 100, lane));
  REFUSED(pinned_wait(memory.data(), 0), TIMEOUT, "");
  const ResumeSoon resume(lane);
  OK(pinned_unregister(memory.data()));
  CHECK(resume.happened());
  fill(memory.data(), MiB, 2);
  CHECK(lane.received(MiB, 1));
}

TEST(no_release_or_acquire_waits_for_a_spinning_kernel, CUDA) {
  CHECK(cu::use_gpu());
  Lane spinning, other;
  Pool mixed([](auto &config) { config.keep_bytes = PINNED_KEEP_NONE; });
  Pool slots([](auto &config) { config.block_size = 64 * KiB, config.initial_blocks = 2; });
  Pool combined([](auto &config) { config.flags = PINNED_WRITE_COMBINED, config.keep_bytes = PINNED_KEEP_NONE; });
  spinning.hold_up();
  for (int round = 0; round < 3; round++)
    for (size_t size : {size_t{100}, 64 * KiB, 9 * MiB})
      for (const Pool *pool : {&mixed, &slots, &combined}) {
        pool->release(pool->acquire(size));
        for (Lane *lane : {&spinning, &other}) OK(pinned_pool_release_after(*pool, pool->acquire(size), *lane));
        OK(pinned_free(allocate(size)));
        pool->stats();
      }
  char *dedicated = allocate(256 * MiB);
  OK(pinned_free_after(dedicated, other));
  CU(StreamSynchronize(other));
  CHECK(allocate(256 * MiB) == dedicated && spinning.is_busy());
  spinning.finish();
}

TEST(free_sync_waits_for_a_context_that_it_has_never_seen, CUDA) {
  char *block = allocate(MiB);
  cu::Handle context = nullptr;
  CU(CtxCreate(&context, 0, 0));
  Lane lane;
  lane.hold_up();
  lane.upload(block, MiB);
  const ResumeSoon resume(lane);
  on_threads(1, [&](int) { OK(pinned_free_sync(block)); });
  CHECK(resume.happened());
}
