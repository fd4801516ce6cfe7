// The PyTorch adapter keeps a block for as long as a stream or a graph uses it.
#include "graph.hpp"

namespace {

at::DataPtr used_on(at::HostAllocator &allocator, cu::Stream stream, size_t size = MiB) {
  at::DataPtr data = allocator.allocate(size);
  CHECK(record(allocator, data, stream));
  return data;
}

} // namespace

TEST(a_stream_may_be_named_before_its_copy_is_queued, CUDA) {
  CHECK(cu::use_gpu());
  Lane lanes[2];
  auto &allocator = installed();
  for (int last : {0, 1}) {
    at::DataPtr data = filled(allocator, MiB, last);
    for (Lane &lane : lanes) {
      CHECK(record(allocator, data, lane));
      lane.hold_up();
      lane.upload(data.get(), MiB);
    }
    data.clear();
    lanes[1 - last].finish();
    overwrite_free_memory(allocator, MiB);
    lanes[last].finish();
    CHECK(lanes[last].received(MiB, last));
    CHECK(becomes_idle(allocator));
  }
}

TEST(an_alias_of_a_block_keeps_it, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed();
  int foreign_context = 0;
  for (size_t offset : {size_t(0), size_t(12345), MiB - 1}) {
    at::DataPtr data = filled(allocator, MiB, offset);
    CHECK(allocator.record_event(static_cast<char *>(data.get()) + offset, &foreign_context, torch_stream(lane)));
    lane.hold_up();
    lane.upload(data.get(), MiB);
    data.clear();
    overwrite_free_memory(allocator, MiB);
    lane.finish();
    CHECK(lane.received(MiB, offset));
  }
}

TEST(other_memory_is_recorded_with_its_owner, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed();
  char theirs = 0, pageable = 0;
  replaced().block = &theirs;
  CHECK(allocator.record_event(&theirs, &theirs, torch_stream(lane)));
  CHECK(!allocator.record_event(&pageable, &pageable, torch_stream(lane)));
  CHECK(!allocator.record_event(nullptr, nullptr, torch_stream(lane)));
  char *own = allocate(MiB);
  lane.hold_up();
  CHECK(allocator.record_event(own + 1, nullptr, torch_stream(lane)));
  OK(pinned_free(own));
  CHECK_EQ(process_stats().pending_bytes, MiB);
  lane.finish();
}

// Frees on a thread with no context, or with that of `freeing_gpu`, a block that the default stream of `gpu` uses.
static void free_elsewhere(int gpu, int freeing_gpu) {
  CHECK(cu::use_gpu(gpu));
  Lane lane(MiB, nullptr, true);
  auto &allocator = installed();
  at::DataPtr data = filled(allocator, MiB, 1);
  CHECK(record(allocator, data, lane, gpu));
  lane.hold_up();
  lane.upload(data.get(), MiB);
  std::thread([&] {
    if (freeing_gpu >= 0) CHECK(cu::use_gpu(freeing_gpu));
    cu::Handle before = nullptr, after = nullptr;
    CU(CtxGetCurrent(&before));
    data.clear();
    CU(CtxGetCurrent(&after));
    CHECK(before == after);
  }).join();
  CHECK_EQ(process_stats().pending_bytes, MiB);
  overwrite_free_memory(allocator, MiB);
  lane.finish();
  CHECK(lane.received(MiB, 1));
  CHECK(becomes_idle(allocator));
}

TEST(a_thread_with_no_context_may_free, CUDA) { free_elsewhere(0, -1); }

TEST(a_thread_on_another_gpu_may_free, SIMS) {
  setenv("SIM_DEVICES", "3", 1);
  free_elsewhere(2, 1);
  unsigned flags = 0;
  int active = 1;
  CU(DevicePrimaryCtxGetState(0, &flags, &active));
  CHECK(!active);
}

TEST(the_per_thread_stream_is_that_of_the_thread_that_named_it, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane(MiB, cu::per_thread, true);
  auto &allocator = installed();
  at::DataPtr data = allocator.allocate(MiB);
  lane.hold_up();
  CHECK(record(allocator, data, lane));
  std::thread([&] { data.clear(); }).join();
  std::this_thread::sleep_for(50ms);
  CHECK_EQ(process_stats().pending_bytes, MiB);
  lane.finish();
}

TEST(the_default_stream_is_that_of_the_context_that_named_it, SIMS) {
  CHECK(cu::use_gpu());
  auto &allocator = installed();
  at::DataPtr data = allocator.allocate(MiB);
  cu::Handle own = nullptr;
  CU(CtxCreate(&own, 0, 0));
  Lane lane(MiB, nullptr, true);
  lane.hold_up();
  CHECK(record(allocator, data, lane));
  data.clear();
  std::this_thread::sleep_for(50ms);
  CHECK_EQ(process_stats().pending_bytes, MiB);
  lane.finish();
}

TEST(a_stream_callback_may_free, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed();
  at::DataPtr data = used_on(allocator, lane);
  CU(LaunchHostFunc(lane, [](void *freed) { static_cast<at::DataPtr *>(freed)->clear(); }, &data));
  CU(StreamSynchronize(lane));
  CHECK(becomes_idle(allocator));
}

TEST(a_block_lasts_as_long_as_the_graph_that_uses_it, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed();
  enum { freed_inside, freed_after, allocated_inside_and_never_recorded };
  for (int way : {freed_inside, freed_after, allocated_inside_and_never_recorded}) {
    in_case("way " + std::to_string(way));
    at::DataPtr data = filled(allocator, MiB, way);
    Graph graph(allocator, lane);
    if (way == allocated_inside_and_never_recorded)
      data = filled(allocator, MiB, way);
    else
      CHECK(record(allocator, data, lane));
    lane.upload(data.get(), MiB);
    if (way == freed_inside) data.clear();
    graph.end();
    data.clear();
    overwrite_free_memory(allocator, MiB);
    allocator.empty_cache();
    graph.replay();
    CHECK(lane.received(MiB, way));
    graph.destroy();
    CHECK(becomes_idle(allocator));
  }
  CHECK(replaced().calls.size() == 9 && replaced().calls[1] == "end" && replaced().calls[2] == "release");
}

TEST(a_free_in_a_capture_still_waits_for_the_work_before_it, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed();
  for (bool announced : {true, false}) {
    at::DataPtr data = filled(allocator, MiB, announced);
    CHECK(record(allocator, data, lane));
    lane.hold_up();
    lane.upload(data.get(), MiB);
    if (announced) allocator.begin_allocate_to_pool({1, 0}, nullptr);
    CU(StreamBeginCapture(lane, cu::global_mode));
    data.clear();
    overwrite_free_memory(allocator, MiB);
    cu::Handle graph = nullptr;
    CU(StreamEndCapture(lane, &graph));
    if (announced) allocator.end_allocate_to_pool({1, 0});
    overwrite_free_memory(allocator, MiB);
    lane.finish();
    CHECK(lane.received(MiB, announced));
    CHECK(becomes_idle(allocator));
    CU(GraphDestroy(graph));
  }
}

TEST(a_full_pool_waits_for_another_threads_capture_but_not_for_its_own, CUDA) {
  CHECK(cu::use_gpu());
  Lane copying, capturing;
  auto &allocator = installed([](auto &config) { config.max_bytes = 16 * MiB; });
  const auto is_served = [&] {
    try {
      return bool(allocator.allocate(12 * MiB));
    } catch (const c10::OutOfMemoryError &) {
      return false;
    }
  };
  at::DataPtr data = used_on(allocator, copying, 12 * MiB);
  Graph graph(allocator, capturing);
  data.clear();
  const auto start = std::chrono::steady_clock::now();
  CHECK(!is_served() && std::chrono::steady_clock::now() - start < 10s);
  auto elsewhere = std::async(std::launch::async, is_served);
  std::this_thread::sleep_for(200ms);
  graph.end();
  CHECK(elsewhere.get());
}

TEST(the_default_stream_is_left_alone_beside_a_blocking_capture, CUDA) {
  CHECK(cu::use_gpu());
  Lane blocking(MiB, 0);
  auto &allocator = installed();
  at::DataPtr data = used_on(allocator, nullptr);
  Graph graph(allocator, blocking);
  data.clear();
  graph.end();
  CHECK(becomes_idle(allocator));
}

TEST(blocks_come_back_after_a_capture_that_never_ends_for_pytorch, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed();
  at::DataPtr data = used_on(allocator, lane);
  Graph graph(allocator, lane);
  CHECK(cu::StreamSynchronize(lane) != 0);
  data.clear();
  CHECK(cu::StreamEndCapture(lane, &graph.graph) != 0);
  CHECK(becomes_idle(allocator));
}

TEST(frees_on_another_thread_ruin_no_capture, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed();
  for (int round = 0; round < 100; round++) {
    std::vector<at::DataPtr> blocks(50);
    for (at::DataPtr &data : blocks) data = used_on(allocator, lane, KiB);
    std::atomic<bool> started = false;
    std::thread freeing([&] {
      for (at::DataPtr &data : blocks) data.clear(), started = true;
    });
    while (!started) std::this_thread::yield();
    Graph graph(allocator, lane);
    freeing.join();
    graph.end();
    CHECK_EQ(process_stats().graph_bytes, 0);
    graph.destroy();
  }
  CHECK(becomes_idle(allocator));
}

TEST(a_use_that_cannot_be_recorded_quarantines_its_block, SIMS) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed();
  at::DataPtr data = used_on(allocator, lane);
  sim::fail("cuEventRecord", cu::unknown);
  data.clear();
  CHECK_EQ(process_stats().quarantined_bytes, MiB);
  CHECK_EQ(allocator.get_stats().active_bytes.current, MiB);
}
