// CUDA graphs: blocks live as long as the graphs that use them, and no call of ours ruins a capture.
#include "support/copier.hpp"

static void churn_and_trim(const Pool &pool) {
  for (size_t size : {4 * KiB, MiB, 5 * MiB}) {
    char *blocks[] = {pool.acquire(size), pool.acquire(size)};
    for (char *block : blocks) fill(block, size, 99), pool.release(block);
  }
  pool.trim();
}

TEST(a_captured_block_lives_as_long_as_its_graph, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  Pool pool;
  for (int way = 0; way < 3; way++) {
    char *block = pool.acquire(MiB);
    fill(block, MiB, way);
    cu::Handle graph = nullptr, executable = nullptr;
    CU(StreamBeginCapture(lane, cu::global_mode));
    lane.upload(block, MiB);
    OK(way == 0 ? pinned_pool_release_after(pool, block, lane) : pinned_record_use(block, lane));
    CU(StreamEndCapture(lane, &graph));
    if (way > 0) {
      REFUSED(pinned_wait(block, 0), TIMEOUT, "graph");
      OK(way == 1 ? pinned_free(block) : pinned_free_sync(block));
    }
    CU(GraphInstantiateWithFlags(&executable, graph, 0));
    CU(GraphDestroy(graph));
    for (int replay = 0; replay < 100; replay++) {
      if (replay % 20 == 0) churn_and_trim(pool);
      if (replay == 50) OK(pinned_pool_invalidate(pool));
      CU(GraphLaunch(executable, lane));
      CHECK(lane.received(MiB, way));
    }
    lane.hold_up();
    CU(GraphLaunch(executable, lane));
    CU(GraphExecDestroy(executable));
    std::this_thread::sleep_for(20ms);
    CHECK_EQ(pool.stats().graph_bytes, MiB);
    lane.finish();
    CHECK(eventually([&] { return pool.stats().pending_bytes == 0; }));
  }
}

TEST(a_block_comes_back_from_an_abandoned_or_ruined_capture, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  Pool pool;
  for (bool ruined : {false, true}) {
    char *early = pool.acquire(MiB), *late = pool.acquire(MiB);
    cu::Handle graph = nullptr;
    CU(StreamBeginCapture(lane, cu::global_mode));
    lane.upload(early, MiB);
    OK(pinned_free_after(early, lane));
    if (ruined) CHECK(cu::StreamSynchronize(lane) != 0);
    OK(pinned_free_after(late, lane));
    CHECK_EQ(cu::StreamEndCapture(lane, &graph) != 0, ruined);
    if (!ruined) CU(GraphDestroy(graph));
    CHECK(eventually([&] { return pool.stats().cached_bytes == pool.stats().held_bytes; }));
  }
}

TEST(a_range_that_a_graph_uses_stays_registered, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  std::vector<char> memory(MiB);
  cu::Handle graph = nullptr;
  OK(pinned_register(memory.data(), MiB, 0));
  CU(StreamBeginCapture(lane, cu::global_mode));
  lane.upload(memory.data(), MiB);
  OK(pinned_record_use(memory.data(), lane));
  CU(StreamEndCapture(lane, &graph));
  REFUSED(pinned_unregister(memory.data()), TIMEOUT, "destroy the graph");
  CHECK(driver_has_pinned(memory.data()));
  CU(GraphDestroy(graph));
  OK(pinned_unregister(memory.data()));
}

static void make_every_call(Lane &lane) {
  std::vector<char> memory(64 * KiB);
  OK(pinned_register(memory.data(), memory.size(), 0));
  OK(pinned_record_use(memory.data(), lane));
  query(memory.data());
  OK(pinned_unregister(memory.data()));
  for (uint32_t backing : backings()) {
    Pool pool([&](auto &config) { set_backing(config, backing), config.max_bytes = config.initial_bytes = 4 * MiB; });
    for (int i = 0; i < 3; i++) {
      void *block = nullptr;
      OK(acquire_within(pool, 3 * MiB, PINNED_WAIT_FOREVER, &block));
      OK(pinned_memset(block, 1, query(block).size));
      OK(pinned_record_use(block, lane));
      OK(pinned_wait(block, PINNED_WAIT_FOREVER));
      OK(i == 2 ? pinned_free_sync(block) : pinned_pool_release_after(pool, block, lane));
    }
    pool.trim();
    OK(pinned_pool_reserve(pool, MiB));
    OK(pinned_pool_invalidate(pool));
  }
  const Copier copier;
  pinned_device_buffer_t buffer = PINNED_INIT(pinned_device_buffer_t);
  OK(pinned_device_alloc(0, 4 * MiB, &buffer));
  Bytes pageable(4 * MiB);
  char *block = allocate(4 * MiB);
  for (char *host : {pageable.data(), block})
    for (size_t size : {KiB, 4 * MiB}) {
      OK(pinned_upload(copier, buffer.ptr, host, size, lane));
      OK(pinned_download(copier, host, buffer.ptr, size, lane));
    }
  std::vector<pinned_copy_t> copies;
  for (size_t at = 0; at < 64 * KiB; at += 2 * KiB)
    copies.push_back({static_cast<char *>(buffer.ptr) + at, block + at, KiB});
  OK(pinned_copy_batch(copier, copies.data(), copies.size(), lane));
  OK(pinned_device_free(buffer.ptr));
  OK(pinned_free_sync(block));
  OK(pinned_device_trim(0, 0, nullptr));
  OK(pinned_dump("/dev/null"));
  OK(pinned_free(allocate(256 * MiB)));
  OK(pinned_free_after(allocate(100, PINNED_WRITE_COMBINED), lane));
  process_stats();
  OK(pinned_invalidate());
  OK(pinned_trim(0, nullptr));
}

TEST(no_call_ruins_a_capture_of_this_or_another_thread, CUDA) {
  CHECK(cu::use_gpu());
  Lane capturing, other;
  for (bool same_thread : {false, true}) {
    cu::Handle graph = nullptr;
    CU(StreamBeginCapture(capturing, cu::global_mode));
    same_thread ? make_every_call(other) : on_threads(1, [&](int) { make_every_call(other); });
    CU(StreamEndCapture(capturing, &graph));
  }
}

TEST(the_null_stream_beside_a_blocking_capture_gives_an_error_and_quarantine, CUDA) {
  CHECK(cu::use_gpu());
  Lane blocking(MiB, 0u);
  Pool pool;
  cu::Handle graph = nullptr;
  CU(StreamBeginCapture(blocking, cu::global_mode));
  REFUSED(pinned_free_after(pool.acquire(MiB), nullptr), CUDA, "while a blocking stream is captured");
  OK(pinned_free_after(pool.acquire(4 * KiB), cu::per_thread));
  CHECK_EQ(pool.stats().quarantined_bytes, MiB);
  CU(StreamEndCapture(blocking, &graph));
}

TEST(a_block_that_cannot_be_tied_to_its_graph_is_quarantined_for_good, SIMS) {
  CHECK(cu::use_gpu());
  Lane lane;
  Pool pool;
  CU(StreamBeginCapture(lane, cu::global_mode));
  for (const char *call : {"cuStreamGetCaptureInfo", "cuUserObjectCreate", "cuGraphRetainUserObject"}) {
    sim::fail(call, cu::unknown);
    REFUSED(pinned_free_after(pool.acquire(MiB), lane), CUDA, call);
  }
  sim::fail("cuStreamIsCapturing", cu::unknown);
  OK(pinned_free_after(pool.acquire(MiB), lane));
  OK(pinned_pool_invalidate(pool));
  CHECK(pool.stats().quarantined_bytes == 3 * MiB && pool.stats().graph_bytes == MiB);
}
