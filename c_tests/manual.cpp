// Runs the code of docs/releasing.md and docs/regions.md, with the runtime's calls put on the driver's.
#include "support/gpu.hpp"

#include <unistd.h>

namespace {

using cudaStream_t = cu::Stream;
using cudaEvent_t = cu::Handle;
using cudaGraph_t = cu::Handle;
using cudaGraphExec_t = cu::Handle;
constexpr int cudaMemcpyHostToDevice = 1, cudaStreamCaptureModeGlobal = cu::global_mode;

void cudaMemcpyAsync(void *to, const void *from, size_t size, int, cudaStream_t stream) {
  CU(MemcpyHtoDAsync(reinterpret_cast<cu::DevicePointer>(to), from, size, stream));
}
void cudaStreamBeginCapture(cudaStream_t stream, int mode) { CU(StreamBeginCapture(stream, mode)); }
void cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) { CU(StreamEndCapture(stream, graph)); }
void cudaGraphInstantiate(cudaGraphExec_t *made, cudaGraph_t graph, int flags) {
  CU(GraphInstantiateWithFlags(made, graph, flags));
}
void cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) { CU(GraphLaunch(executable, stream)); }
void cudaGraphDestroy(cudaGraph_t graph) { CU(GraphDestroy(graph)); }
void cudaGraphExecDestroy(cudaGraphExec_t executable) { CU(GraphExecDestroy(executable)); }
void cudaEventCreate(cudaEvent_t *event) { CU(EventCreate(event, 0)); }
void cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { CU(EventRecord(event, stream)); }
void cudaEventSynchronize(cudaEvent_t event) { CU(EventSynchronize(event)); }
void cudaEventDestroy(cudaEvent_t event) { CU(EventDestroy(event)); }

#define TRY(call) OK(call)
#include "regions.inc"
#include "releasing.inc"

} // namespace

TEST(the_manuals_staging_loop_delivers_every_byte, CUDA) {
  constexpr size_t size = 30 * MiB + 5;
  CHECK(cu::use_gpu());
  Lane lane(size);
  Pool pool([](auto &config) { config.max_bytes = 8 * MiB; });
  std::vector<char> source(size);
  fill(source.data(), size, 1);
  lane.hold_up();
  std::thread resume([&] { CHECK(eventually([&] { return pool.stats().waits > 0; })), lane.resume(); });
  upload(pool, reinterpret_cast<char *>(lane.buffer), source.data(), size, lane);
  resume.join();
  CHECK(lane.received(size, 1));
}

TEST(the_manuals_ring_never_writes_under_a_replay, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  Pool pool;
  std::vector<char> input(MiB);
  std::vector<char *> seen;
  for (int step = 0; step < 10; step++) seen.push_back(allocate(MiB));
  {
    InputRing ring(pool, reinterpret_cast<void *>(lane.buffer), MiB, lane);
    lane.hold_up();
    const ResumeSoon resume(lane);
    for (int step = 0; step < 10; step++) {
      fill(input.data(), MiB, step);
      ring.replay(input.data());
      CU(MemcpyDtoHAsync(seen[step], lane.buffer, MiB, lane));
    }
  }
  lane.finish();
  for (int step = 0; step < 10; step++) CHECK(holds(seen[step], MiB, step));
  CHECK(eventually([&] { return pool.stats().cached_bytes == pool.stats().held_bytes; }));
}

TEST(the_manuals_cache_is_made_and_attached, ANY) {
  int percent = -1;
  char *cache = static_cast<char *>(make_cache(30, 5 * MiB, &percent));
  pinned_export_t sent = PINNED_INIT(pinned_export_t);
  OK(pinned_export(cache, &sent));
  round_trip(attach(sent) + 60 * MiB, 5 * MiB);
  CHECK(percent == 100 && holds(cache + 60 * MiB, 5 * MiB, 5 * MiB));
}
