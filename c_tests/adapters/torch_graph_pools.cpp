// The PyTorch adapter reuses a capture's temporaries within its graph pool, and nowhere else.
#include "graph.hpp"

// The address of a tensor that is freed at once.
static void *temporary(at::HostAllocator &allocator, size_t size = MiB) { return allocator.allocate(size).get(); }

TEST(a_capture_reuses_a_temporary_that_no_copy_used, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed();
  Graph graph(allocator, lane);
  void *const first = temporary(allocator, 16 * MiB);
  for (int round = 0; round < 50; round++) CHECK(temporary(allocator, 16 * MiB) == first);
  CHECK_EQ(process_stats().held_bytes, 16 * MiB);
  {
    const at::DataPtr one = allocator.allocate(16 * MiB), other = allocator.allocate(16 * MiB);
    CHECK(one.get() != other.get());
  }
  graph.end();
  graph.destroy();
  // The library is asked, since reading the adapter's statistics would release them too.
  CHECK_EQ(process_stats().in_use_bytes, 0);
  CHECK(becomes_idle(allocator));
}

TEST(a_capture_does_not_reuse_a_temporary_that_a_copy_used, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed();
  for (bool through_an_alias : {false, true}) {
    Graph graph(allocator, lane);
    void *const spare = temporary(allocator);
    at::DataPtr data = filled(allocator, MiB, 1);
    CHECK(data.get() == spare);
    CHECK(through_an_alias ? allocator.record_event(static_cast<char *>(spare) + 1, nullptr, torch_stream(lane))
                           : record(allocator, data, lane));
    lane.upload(data.get(), MiB);
    data.clear();
    overwrite_free_memory(allocator, MiB);
    graph.end();
    graph.replay();
    CHECK(lane.received(MiB, 1));
    graph.destroy();
    CHECK(becomes_idle(allocator));
  }
}

TEST(a_temporary_reaches_nobody_outside_its_graph_pool, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane, other_lane;
  auto &allocator = installed();
  Graph graph(allocator, lane);
  lane.upload(filled(allocator, MiB, 1).get(), MiB);
  std::thread([&] {
    CHECK(cu::use_gpu());
    set_current_stream(other_lane);
    overwrite_free_memory(allocator, MiB);
    // A capture that PyTorch did not begin.
    cu::Handle foreign = nullptr;
    CU(StreamBeginCapture(other_lane, cu::thread_local_mode));
    overwrite_free_memory(allocator, MiB);
    CU(StreamEndCapture(other_lane, &foreign));
    Graph of_another_pool(allocator, other_lane, {2, 0});
    overwrite_free_memory(allocator, MiB);
    of_another_pool.end();
  }).join();
  graph.end();
  allocator.empty_cache();
  overwrite_free_memory(allocator, MiB);
  graph.replay();
  CHECK(lane.received(MiB, 1));
}

TEST(graphs_that_share_a_pool_share_temporaries_and_each_keeps_them, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed();
  Graph first(allocator, lane);
  at::DataPtr data = allocator.allocate(MiB);
  void *const address = data.get();
  first.end();
  data.clear();
  // PyTorch does this before each capture.
  allocator.empty_cache();
  Graph second(allocator, lane);
  CHECK(temporary(allocator) == address);
  second.end();
  first.destroy();

  Graph third(allocator, lane);
  data = filled(allocator, MiB, 1);
  CHECK(data.get() == address);
  lane.upload(address, MiB);
  third.end();
  second.destroy();
  // The pool goes before the graph, as it does while a replay is still running.
  allocator.release_pool(third.id);
  data.clear();
  CHECK_EQ(process_stats().graph_bytes, MiB);
  overwrite_free_memory(allocator, MiB);
  third.replay();
  CHECK(lane.received(MiB, 1));
  CU(GraphDestroy(third.graph));
  CHECK(becomes_idle(allocator));
}

TEST(temporaries_of_changing_sizes_take_few_blocks, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed();
  Graph graph(allocator, lane);
  for (size_t size = 9 * MiB; size <= 16 * MiB; size += 128 * KiB)
    CHECK_LE(size, query(temporary(allocator, size)).size);
  CHECK_EQ(process_stats().in_use_bytes, 25 * MiB);
  CHECK_EQ(query(temporary(allocator, 5 * MiB)).size, 9 * MiB);
  CHECK_EQ(query(temporary(allocator, KiB)).size, KiB);
  graph.end();
}

TEST(a_growing_temporary_is_not_rounded_up_beyond_the_limit, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed([](auto &config) { config.initial_bytes = config.max_bytes = 20 * MiB; });
  Graph graph(allocator, lane);
  for (size_t size : {8 * MiB, 10 * MiB}) CHECK_EQ(query(temporary(allocator, size)).size, size);
  graph.end();
}

TEST(the_temporaries_of_a_failed_capture_come_back, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed([](auto &config) { config.max_bytes = 16 * MiB; });
  for (bool at_the_limit : {false, true}) {
    Graph graph(allocator, lane, {1 + at_the_limit, 0});
    temporary(allocator, 12 * MiB);
    CHECK(cu::StreamSynchronize(lane) != 0);
    CHECK(cu::StreamEndCapture(lane, &graph.graph) != 0);
    const auto is_served = [&] {
      try {
        return temporary(allocator, 12 * MiB) != nullptr;
      } catch (const c10::OutOfMemoryError &) {
        return false;
      }
    };
    CHECK(at_the_limit ? eventually(is_served) : becomes_idle(allocator));
  }
}
