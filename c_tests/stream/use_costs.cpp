// What recording a use costs in driver calls does not depend on how many streams, uses or buffers there are.
#include "support/gpu.hpp"

namespace cu {
CU_DECLARE(StreamWaitEvent, , Stream, Handle, unsigned)
} // namespace cu

namespace {

// Streams that are all held up behind one lane, until finish().
class BusyStreams {
public:
  explicit BusyStreams(size_t count) : streams(count) {
    cu::Handle gate = nullptr;
    CU(EventCreate(&gate, 0));
    lane_.hold_up();
    CU(EventRecord(gate, lane_));
    for (cu::Stream &stream : streams) {
      CU(StreamCreate(&stream, cu::non_blocking));
      CU(StreamWaitEvent(stream, gate, 0));
    }
  }

  void finish() {
    lane_.finish();
    for (cu::Stream stream : streams) {
      CU(StreamSynchronize(stream));
      CU(StreamDestroy(stream));
    }
  }

  std::vector<cu::Stream> streams;

private:
  Lane lane_;
};

uint64_t queries_in(const std::function<void()> &work) {
  const uint64_t before = sim::count("cuEventQuery");
  work();
  return sim::count("cuEventQuery") - before;
}

void *device_buffer(size_t size) {
  pinned_device_buffer_t buffer = PINNED_INIT(pinned_device_buffer_t);
  OK(pinned_device_alloc(0, size, &buffer));
  return buffer.ptr;
}

} // namespace

TEST(one_block_on_many_busy_streams_takes_a_few_queries_a_call, SIMS) {
  CHECK(cu::use_gpu());
  std::vector<char> registered(4 * KiB);
  OK(pinned_register(registered.data(), registered.size(), 0));
  for (char *memory : {allocate(4 * KiB), registered.data()})
    for (size_t count : {1, 16, 33, 64, 256}) {
      in_case(std::to_string(count) + " streams");
      BusyStreams busy(count);
      for (size_t call = 0; call < 600; call++)
        CHECK_LE(queries_in([&] { OK(pinned_record_use(memory, busy.streams[call % count])); }), 4);
      CHECK_LE(queries_in([&] { REFUSED(pinned_wait(memory, 0), TIMEOUT, "still uses"); }), 8);
      busy.finish();
      OK(pinned_wait(memory, 0));
    }
  OK(pinned_unregister(registered.data()));
}

TEST(a_thread_remembers_all_the_streams_that_it_uses_in_turn, SIM) {
  CHECK(cu::use_gpu());
  char *block = allocate(4 * KiB);
  BusyStreams busy(300);
  const auto use_all = [&] {
    for (cu::Stream stream : busy.streams) OK(pinned_record_use(block, stream));
  };
  use_all();
  use_all();
  // The library asks for a stream's context only when it meets the stream anew.
  const uint64_t lookups = sim::count("cuStreamGetCtx");
  CHECK_EQ(queries_in(use_all), 0);
  CHECK_EQ(sim::count("cuStreamGetCtx"), lookups);
  busy.finish();
}

TEST(a_stalled_stream_is_queried_rarely_and_once_a_poll, SIM) {
  CHECK(cu::use_gpu());
  char *block = allocate(4 * KiB);
  BusyStreams busy(1);
  for (int i = 0; i < 1600; i++) OK(pinned_record_use(block, busy.streams[0]));
  CHECK_LE(sim::count("cuEventQuery"), 1600 / 16);
  CHECK_EQ(queries_in([&] { REFUSED(pinned_wait(block, 0), TIMEOUT, "still uses"); }), 1);
  busy.finish();
}

TEST(the_events_of_destroyed_streams_are_reused, SIMS) {
  CHECK(cu::use_gpu());
  char *block = allocate(4 * KiB);
  for (int i = 0; i < 2000; i++) {
    cu::Stream stream = nullptr;
    CU(StreamCreate(&stream, cu::non_blocking));
    OK(pinned_record_use(block, stream));
    CU(StreamSynchronize(stream));
    CU(StreamDestroy(stream));
  }
  CHECK_LE(sim::count("events"), 100);
}

TEST(freeing_a_device_buffer_takes_a_few_queries_however_many_are_pending, SIMS) {
  CHECK(cu::use_gpu());
  BusyStreams busy(100);
  std::vector<void *> buffers(500);
  for (void *&buffer : buffers) buffer = device_buffer(512);
  for (size_t i = 0; i < 500; i++)
    CHECK_LE(queries_in([&] { OK(pinned_device_free_after(buffers[i], busy.streams[i % 100])); }), 8);
  busy.finish();
  const uint64_t allocations = sim::count("cuMemAlloc");
  for (size_t i = 0; i < 500; i++) device_buffer(512);
  CHECK_EQ(sim::count("cuMemAlloc"), allocations);
}

TEST(a_device_buffer_is_refused_or_added_only_once_every_stream_has_been_queried, SIMS) {
  CHECK(cu::use_gpu());
  Lane lane;
  BusyStreams busy(50);
  for (cu::Stream stream : busy.streams) OK(pinned_device_free_after(device_buffer(KiB), stream));
  void *last = device_buffer(KiB);
  for (const size_t limit : {size_t{0}, 51 * KiB}) {
    OK(pinned_device_set_limits(0, limit, 0));
    for (int i = 0; i < 20; i++) {
      OK(pinned_device_free_after(last, lane));
      CU(StreamSynchronize(lane));
      CHECK_EQ(device_buffer(KiB), last);
    }
  }
  busy.finish();
}

TEST(all_uses_in_one_capture_share_one_user_object, SIMS) {
  CHECK(cu::use_gpu());
  Lane lanes[2];
  Pool pool;
  cu::Handle fork = nullptr, join = nullptr, graph = nullptr;
  CU(EventCreate(&fork, 0));
  CU(EventCreate(&join, 0));
  char *kept = pool.acquire(4 * KiB);
  CU(StreamBeginCapture(lanes[0], cu::relaxed_mode));
  CU(EventRecord(fork, lanes[0]));
  CU(StreamWaitEvent(lanes[1], fork, 0));
  on_threads(4, [&](int thread) {
    for (int i = 0; i < 50; i++) {
      OK(pinned_record_use(kept, lanes[thread % 2]));
      OK(pinned_free_after(pool.acquire(4 * KiB), lanes[thread % 2]));
    }
  });
  CU(EventRecord(join, lanes[1]));
  CU(StreamWaitEvent(lanes[0], join, 0));
  CU(StreamEndCapture(lanes[0], &graph));
  pool.release(kept);
  CHECK_EQ(sim::count("cuUserObjectCreate"), 1);
  CHECK_EQ(pool.stats().graph_bytes, 201 * 4 * KiB);
  CU(GraphDestroy(graph));
  CHECK(eventually([&] { return pool.stats().pending_bytes == 0; }));
}

// The first graph is destroyed before the second capture, so the driver may give both the same handle.
TEST(each_capture_on_a_stream_holds_only_its_own_blocks, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  Pool pool;
  const size_t sizes[] = {4 * KiB, MiB};
  cu::Handle executables[2];
  for (int i : {0, 1}) {
    char *block = pool.acquire(sizes[i]);
    cu::Handle graph = nullptr;
    CU(StreamBeginCapture(lane, cu::global_mode));
    lane.upload(block, sizes[i]);
    OK(pinned_free_after(block, lane));
    CU(StreamEndCapture(lane, &graph));
    CU(GraphInstantiateWithFlags(&executables[i], graph, 0));
    CU(GraphDestroy(graph));
  }
  CU(GraphExecDestroy(executables[0]));
  CHECK(eventually([&] { return pool.stats().graph_bytes <= MiB; }));
  CHECK_EQ(pool.stats().graph_bytes, MiB);
  CU(GraphExecDestroy(executables[1]));
  CHECK(eventually([&] { return pool.stats().pending_bytes == 0; }));
}
