// A block comes back only when every stream that used it is past that use, and nobody waits for that.
#include "support/gpu.hpp"

using Release = std::function<void(const Pool &, char *, Lane &)>;

// Releases a block under a held-up upload, overwrites whatever the pool then hands out, and lets the upload run.
static bool upload_survives(uint32_t backing, size_t size, Lane &lane, const Release &release) {
  Pool pool([&](auto &config) { set_backing(config, backing); });
  char *block = pool.acquire(size);
  fill(block, size, 1);
  lane.hold_up();
  lane.upload(block, size);
  release(pool, block, lane);
  CHECK(lane.is_busy());
  std::vector<char *> later;
  for (int i = 0; i < 6; i++) {
    fill(later.emplace_back(pool.acquire(size)), size, 2);
    if (i == 2) pool.stats();
  }
  lane.finish();
  for (char *each : later) pool.release(each);
  CHECK_EQ(pool.stats().cached_bytes, pool.stats().held_bytes);
  return lane.received(size, 1);
}

static const Release after_stream = [](auto &pool, char *block, Lane &lane) {
  OK(pinned_pool_release_after(pool, block, lane));
};

TEST(a_block_under_a_copy_is_not_handed_out, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane(3 * MiB);
  const Release ways[] = {
      after_stream, [](auto &, char *block, Lane &lane) { OK(pinned_free_after(block, lane)); },
      [](auto &pool, char *block, Lane &lane) {
        void *const blocks[] = {pool.acquire(1), nullptr, block};
        OK(pinned_free_many_after(blocks, 3, lane));
      },
      [](auto &pool, char *block, Lane &lane) { OK(pinned_record_use(block, lane)), pool.release(block); },
      [](auto &, char *block, Lane &lane) {
        OK(pinned_record_use(block + 999, lane));
        on_threads(1, [&](int) { OK(pinned_free(block)); });
      }};
  for (uint32_t backing : {PINNED_BACKING_AUTO, PINNED_BACKING_REGISTERED, PINNED_BACKING_HOST_ALLOC})
    for (size_t size : {size_t{1000}, 256 * KiB, 3 * MiB})
      for (const Release &way : ways) CHECK(upload_survives(backing, size, lane, way));
}

TEST(blocks_that_are_freed_together_keep_their_own_uses_and_survive_a_bad_one, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane, other;
  Pool pool;
  char *used = pool.acquire(MiB), *plain = allocate(MiB), *kept = pool.acquire(MiB), *dedicated = allocate(256 * MiB);
  other.hold_up();
  OK(pinned_record_use(used, other));
  lane.hold_up();
  void *const blocks[] = {used, kept + 1, plain, plain, dedicated};
  CHECK_EQ(pinned_free_many_after(blocks, 5, lane), PINNED_ERR_INNER_POINTER);
  CHECK(std::strstr(pinned_last_error(), "ptrs[1]"));
  CHECK_EQ(process_stats().pending_bytes, 258 * MiB);
  CHECK_EQ(process_stats().in_use_bytes, MiB);
  lane.finish();
  CHECK_EQ(process_stats().pending_bytes, MiB);
  other.finish();
  pool.release(kept);
  OK(pinned_free_many_after(nullptr, 0, nullptr));
  CHECK_EQ(pinned_free_many_after(nullptr, 1, lane), PINNED_ERR_INVALID_ARGUMENT);
}

TEST(blocks_that_are_freed_together_share_one_event_and_its_failure, SIMS) {
  CHECK(cu::use_gpu());
  Lane lane;
  Pool pool;
  const auto free_sixteen = [&] {
    void *blocks[16];
    for (void *&block : blocks) block = pool.acquire(4 * KiB);
    return pinned_free_many_after(blocks, 16, lane);
  };
  const auto before = sim::count("cuEventRecord");
  OK(free_sixteen());
  CHECK_EQ(sim::count("cuEventRecord") - before, 1);
  sim::fail("cuEventRecord", cu::unknown);
  CHECK_EQ(free_sixteen(), PINNED_ERR_CUDA);
  CHECK_EQ(pool.stats().quarantined_bytes, 64 * KiB);
}

TEST(the_in_flight_test_sees_wrong_bytes_after_a_plain_release, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane(3 * MiB);
  for (size_t size : {256 * KiB, 3 * MiB}) {
    CHECK(!upload_survives(PINNED_BACKING_AUTO, size, lane,
                           [](auto &pool, char *block, Lane &) { pool.release(block); }));
    CHECK(lane.received(size, 2));
  }
}

TEST(a_pending_block_is_counted_and_survives_trim_and_destroy, MODERN) {
  CHECK(cu::use_gpu());
  Lane lane(4 * MiB);
  {
    Pool pool([](auto &config) { config.keep_bytes = PINNED_KEEP_NONE; });
    char *block = pool.acquire(4 * MiB);
    fill(block, 4 * MiB, 1);
    lane.hold_up();
    lane.upload(block, 4 * MiB);
    OK(pinned_pool_release_after(pool, block, lane));
    REFUSED(pinned_free_after(block, lane), DOUBLE_FREE, "");
    REFUSED(pinned_record_use(block, lane), UNKNOWN_POINTER, "released");
    CHECK(pool.trim() == 0 && pool.stats().pending_bytes == 4 * MiB && pool.stats().in_use_blocks == 0);
    OK(pinned_pool_invalidate(pool));
  }
  CHECK_EQ(process_stats().pending_bytes, 4 * MiB);
  lane.finish();
  CHECK(lane.received(4 * MiB, 1));
  CHECK_EQ(process_stats().held_bytes, 0);
}

TEST(each_step_sees_its_own_data_while_the_cpu_runs_ahead, CUDA) {
  constexpr size_t steps = 150, size = 64 * KiB;
  CHECK(cu::use_gpu());
  Lane lanes[] = {Lane(steps * size), Lane(steps * size)};
  Pool pool;
  lanes[1].hold_up();
  for (size_t step = 0; step < steps; step++) {
    if (step == 50) lanes[0].hold_up();
    if (step == 100) lanes[1].resume();
    for (int side : {0, 1}) {
      char *block = pool.acquire(size);
      fill(block, size, 2 * step + side);
      lanes[side].upload(block, size, step * size);
      OK(pinned_pool_release_after(pool, block, lanes[side]));
    }
  }
  for (int side : {0, 1}) {
    lanes[side].finish();
    for (size_t step = 0; step < steps; step++) CHECK(lanes[side].received(size, 2 * step + side, step * size));
  }
}

// Three streams in three contexts, on as many GPUs as there are, finish in every order.
TEST(a_block_used_on_several_streams_waits_for_the_last, CUDA) {
  setenv("SIM_DEVICES", "2", 1);
  cu::Handle contexts[3];
  std::vector<Lane> lanes;
  for (int i = 0; i < 3; i++) {
    CHECK(cu::use_gpu(is_simulated() && i == 1));
    if (i == 2) CU(CtxCreate(&contexts[i], 0, 0));
    CU(CtxGetCurrent(&contexts[i]));
    lanes.emplace_back();
  }
  Pool pool;
  int order[] = {0, 1, 2};
  do {
    char *block = pool.acquire(MiB);
    fill(block, MiB, order[0] * 3 + order[1]);
    for (int i = 0; i < 3; i++) {
      CU(CtxSetCurrent(contexts[i]));
      lanes[i].hold_up();
      lanes[i].upload(block, MiB);
    }
    CU(CtxSetCurrent(nullptr));
    for (int i : {0, 1}) OK(pinned_record_use(block, lanes[i]));
    OK(pinned_free_after(block, lanes[2]));
    for (int i : order) {
      CHECK_EQ(pool.stats().pending_bytes, MiB);
      lanes[i].finish();
    }
    CHECK_EQ(pool.stats().pending_bytes, 0);
    for (int i = 0; i < 3; i++) {
      CU(CtxSetCurrent(contexts[i]));
      CHECK(lanes[i].received(MiB, order[0] * 3 + order[1]));
    }
  } while (std::next_permutation(order, order + 3));
}

TEST(a_stuck_stream_holds_up_no_other, CUDA) {
  CHECK(cu::use_gpu());
  Lane stuck, moving;
  Pool pool([](auto &config) { config.block_size = 64 * KiB, config.max_blocks = 4; });
  stuck.hold_up();
  for (int i = 0; i < 500; i++) {
    char *block = pool.acquire(64 * KiB);
    Lane &lane = i == 0 || i == 7 || i == 8 ? stuck : moving;
    lane.upload(block, 64 * KiB);
    OK(pinned_pool_release_after(pool, block, lane));
    CU(StreamSynchronize(moving));
  }
  CHECK_EQ(pool.stats().pending_bytes, 3 * 64 * KiB);
  stuck.finish();
}

TEST(only_the_blocks_that_a_stream_has_passed_come_back, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  Pool pool;
  for (size_t passed : {0, 1, 2, 17, 39, 40}) {
    std::vector<char *> blocks(40);
    for (char *&block : blocks) block = pool.acquire(4 * KiB);
    for (size_t i = 0; i < blocks.size(); i++) {
      if (i == passed) lane.hold_up();
      OK(pinned_record_use(blocks[i], lane));
    }
    std::shuffle(blocks.begin(), blocks.end(), std::mt19937(passed));
    for (char *block : blocks) pool.release(block);
    CHECK(eventually([&] { return pool.stats().pending_bytes <= (40 - passed) * 4 * KiB; }));
    CHECK_EQ(pool.stats().pending_bytes, (40 - passed) * 4 * KiB);
    lane.finish();
  }
}

TEST(a_recycled_stream_handle_does_not_answer_for_the_old_stream, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  Pool pool;
  char *block = pool.acquire(MiB);
  fill(block, MiB, 1);
  lane.hold_up();
  lane.upload(block, MiB);
  OK(pinned_free_after(block, lane));
  const cu::Stream destroyed = lane.stream;
  CU(StreamDestroy(destroyed));
  CU(StreamCreate(&lane.stream, cu::non_blocking));
  if (is_simulated()) CHECK(lane.stream == destroyed);
  OK(pinned_free_after(pool.acquire(4 * KiB), lane));
  CU(StreamSynchronize(lane));
  CHECK_EQ(pool.stats().pending_bytes, MiB);
  lane.resume();
  CHECK(eventually([&] { return pool.stats().pending_bytes == 0; }));
  CHECK(lane.received(MiB, 1));
}

TEST(the_default_streams_are_followed, CUDA) {
  CHECK(cu::use_gpu());
  for (cu::Stream handle : {cu::Stream{}, reinterpret_cast<cu::Stream>(1), cu::per_thread}) {
    Lane lane(MiB, handle, true);
    CHECK(upload_survives(PINNED_BACKING_AUTO, MiB, lane, after_stream));
  }
}

TEST(each_thread_has_its_own_per_thread_stream, CUDA) {
  CHECK(cu::use_gpu());
  Lane mine(MiB, cu::per_thread, true);
  Pool pool;
  mine.hold_up();
  OK(pinned_free_after(pool.acquire(MiB), mine));
  on_threads(1, [&](int) {
    CHECK(cu::use_gpu());
    OK(pinned_free_after(pool.acquire(4 * KiB), cu::per_thread));
    CU(StreamSynchronize(cu::per_thread));
  });
  CHECK_EQ(pool.stats().pending_bytes, MiB);
  mine.finish();
}

TEST(without_a_gpu_a_stream_is_ignored, NONE) {
  char *block = allocate(100);
  OK(pinned_record_use(block, nullptr));
  OK(pinned_wait(block, 0));
  OK(pinned_free_after(block, nullptr));
  OK(pinned_free_sync(allocate(100)));
  REFUSED(pinned_record_use(block, nullptr), UNKNOWN_POINTER, "");
  CHECK_EQ(process_stats().cached_bytes, process_stats().held_bytes);
}

TEST(bad_pointers_to_the_stream_calls_change_nothing, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  Pool pool, other;
  char *block = pool.acquire(1000), foreign[8];
  OK(pinned_record_use(block, lane));
  REFUSED(pinned_free_after(block + 256, lane), INNER_POINTER, "");
  REFUSED(pinned_free_sync(block + 1), INNER_POINTER, "");
  REFUSED(pinned_pool_release_after(other, block, lane), WRONG_POOL, "");
  REFUSED(pinned_pool_release_after(nullptr, block, lane), INVALID_ARGUMENT, "pool is NULL");
  for (pinned_status_t status : {pinned_free_after(foreign, lane), pinned_free_sync(foreign),
                                 pinned_record_use(foreign, lane), pinned_wait(foreign, 0)})
    CHECK_EQ(status, PINNED_ERR_UNKNOWN_POINTER);
  OK(pinned_record_use(nullptr, lane));
  OK(pinned_wait(nullptr, 0));
  OK(pinned_free_after(nullptr, lane));
  OK(pinned_free_sync(nullptr));
  CHECK_EQ(pool.stats().in_use_blocks, 1);
  pool.release(block);
}

TEST(events_are_pooled_and_queried_in_batches, SIM) {
  CHECK(cu::use_gpu());
  Lane lane;
  Pool pool;
  char *kept = pool.acquire(100);
  for (int i = 0; i < 10000; i++) OK(pinned_pool_release_after(pool, pool.acquire(4 * KiB), lane));
  CHECK_LE(sim::count("cuEventQuery"), 10000 / 16);
  for (int i = 0; i < 10000; i++) OK(pinned_record_use(kept, lane));
  for (int i = 0; i < 200; i++) on_threads(1, [&](int) { OK(pinned_free_after(pool.acquire(100), lane)); });
  CHECK_LE(sim::count("events"), 200);
  CHECK_EQ(pool.stats().held_bytes, 2 * MiB);
  pool.release(kept);
}

TEST(threads_that_share_streams_at_a_tight_limit_see_no_wrong_byte, CUDA) {
  CHECK(cu::use_gpu());
  constexpr size_t threads = 6, steps = 150, stride = 96 * KiB;
  Lane lanes[] = {Lane(threads * steps * stride), Lane(threads * steps * stride)};
  Pool pool([](auto &config) { config.max_bytes = 512 * KiB; });
  auto size_of = [](size_t step) { return 1 + step * 7919 % stride; };
  on_threads(threads, [&](int thread) {
    CHECK(cu::use_gpu());
    for (size_t step = thread * steps; step < (thread + 1) * steps; step++) {
      void *block = nullptr;
      OK(acquire_within(pool, size_of(step), PINNED_WAIT_FOREVER, &block));
      fill(block, size_of(step), step);
      lanes[step % 2].upload(block, size_of(step), step * stride);
      OK(pinned_pool_release_after(pool, block, lanes[step % 2]));
    }
  });
  for (size_t step = 0; step < threads * steps; step++)
    CHECK(lanes[step % 2].received(size_of(step), step, step * stride));
}
