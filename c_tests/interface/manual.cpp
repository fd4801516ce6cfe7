// Runs the code of the manual's pages on the C API, with the runtime's calls put on the driver's.
#include "support/copier.hpp"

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
#include "manual/allocating.inc"
#include "manual/copies.inc"
#include "manual/kv-cache.inc"
#include "manual/pools.inc"
#include "manual/troubleshooting.inc"
#include "manual/weights.inc"

} // namespace

TEST(the_manuals_layouts_move_the_blocks_that_they_name, CUDA) {
  constexpr size_t piece = 256, blocks = 4, array = blocks * piece, size = 4 * array;
  const Copier copier;
  const Lane lane;
  char *cache = allocate(size), *gpu = on_gpu(lane);
  const Bytes pattern = pattern_of(size, 1);
  fill(cache, size, 1);
  pinned_layout_t *layout = vllm_layout(copier, cache, blocks, {gpu, gpu + 2 * array}, blocks, piece);
  swap_in(layout, {3, 1}, {0, 2}, lane);
  const Bytes got = read_gpu(lane, gpu, size);
  for (size_t plane = 0; plane < 4; plane++)
    CHECK(std::memcmp(&got[plane * array + 2 * piece], &pattern[(4 + plane) * piece], piece) == 0);
  OK(pinned_layout_destroy(layout));

  layout = token_layout(copier, cache, blocks, {gpu, gpu + array, gpu + 2 * array, gpu + 3 * array}, blocks, piece);
  const int32_t indices[] = {2, 3}, *on_device = reinterpret_cast<int32_t *>(gpu + size);
  lane.upload(indices, sizeof indices, size);
  save_layer(layout, 1, on_device, on_device + 1, 1, lane);
  OK(pinned_wait(cache, PINNED_WAIT_FOREVER));
  Bytes expected = pattern;
  for (size_t plane : {2, 3}) std::memcpy(&expected[plane * array + 3 * piece], &got[plane * array + 2 * piece], piece);
  CHECK(Bytes(cache, cache + size) == expected);
  OK(pinned_layout_destroy(layout)), OK(pinned_free(cache));
}

TEST(the_manuals_input_pool_is_ready_and_can_be_reserved_in_the_background, MODERN) {
  pinned_pool_t *pool = create_input_pool();
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  OK(pinned_pool_stats(pool, &stats));
  CHECK_EQ(stats.cached_bytes, 256 * MiB);
  OK(pin_in_background(pool, 260 * MiB).get());
  OK(pinned_pool_stats(pool, &stats));
  CHECK_EQ(stats.cached_bytes, 260 * MiB);
  OK(pinned_pool_destroy(pool));
}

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

TEST(the_manuals_cache_blocks_land_in_their_places, CUDA) {
  constexpr size_t size = 16 * KiB, count = 32;
  const Copier copier;
  const Lane lane(count * size);
  char *cache = allocate(count * size);
  std::vector<std::pair<size_t, size_t>> moves;
  for (size_t block = 0; block < count; block++) {
    fill(cache + block * size, size, block);
    moves.emplace_back(block, block * 5 % count);
  }
  restore(copier, on_gpu(lane), cache, size, moves, lane);
  for (const auto &[from, to] : moves) CHECK(lane.received(size, from, to * size));
}

TEST(the_manuals_drop_in_waits_and_its_successor_does_not, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane(2 * MiB);
  lane.hold_up();
  send(on_gpu(lane), pattern_of(MiB, 1).data(), MiB, lane);
  CHECK(lane.is_busy());
  const ResumeSoon resume(lane);
  send_and_wait(on_gpu(lane) + MiB, pattern_of(MiB, 2).data(), MiB, lane);
  CHECK(resume.happened() && lane.received(MiB, 1) && lane.received(MiB, 2, MiB));
}

TEST(the_manuals_columns_arrive_packed, CUDA) {
  const Copier copier;
  const Lane lane;
  const float matrix[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, wanted[] = {2, 3, 6, 7, 10, 11};
  upload_columns(copier, reinterpret_cast<float *>(lane.buffer), matrix, 3, 4, 1, 2, lane);
  CHECK(std::memcmp(read_gpu(lane, on_gpu(lane), sizeof wanted).data(), wanted, sizeof wanted) == 0);
}

TEST(the_manuals_checkpoint_is_saved_and_loaded_again, CUDA) {
  constexpr size_t size = MiB + 1;
  const Copier copier;
  const Lane source(size), target(size);
  const std::vector<int> shards = {fileno(std::tmpfile()), fileno(std::tmpfile())};
  auto model = [&](char *device, Bytes &host) {
    return std::vector<Tensor>{{device, size, 1, 8}, {host.data(), size, 0, 3}};
  };
  Bytes saved = pattern_of(size, 2), loaded(size);
  write_gpu(source, pattern_of(size, 1));
  CHECK(save(copier, model(on_gpu(source), saved), shards, source));
  load(model(on_gpu(target), loaded), shards, target);
  CHECK(!target.is_busy() && target.received(size, 1) && loaded == saved);

  Status status;
  const auto copies = entries_for(model(on_gpu(target), loaded), shards);
  CHECK(try_load(copier, copies, &status, target) && status.percent == 100);
  status.cancelled = true;
  CHECK(!try_load(copier, copies, &status, target) && status.percent == 0);
}

TEST(the_manuals_failure_leaves_a_dump, ANY) {
  const Pool pool([](auto &config) { config.name = "small", config.max_bytes = MiB; });
  const std::string path = "manual-" + std::to_string(getpid()) + ".json";
  std::string why;
  CHECK(acquire_or_dump(pool, MiB, path.c_str(), &why) && why.empty());
  CHECK(!acquire_or_dump(pool, MiB, path.c_str(), &why));
  CHECK(why.find("\"small\" cannot serve 1 MiB") != why.npos && why.find(path) != why.npos && !unlink(path.c_str()));
}
