// Streams of green contexts.
#include "support/copier.hpp"

namespace cu {
CU_DECLARE(DeviceGetDevResource, , int, void *, int)
CU_DECLARE(DevSmResourceSplitByCount, , void *, unsigned *, const void *, void *, unsigned, unsigned)
CU_DECLARE(DevResourceGenerateDesc, , Handle *, void *, unsigned)
CU_DECLARE(GreenCtxCreate, , Handle *, Handle, int, unsigned)
CU_DECLARE(GreenCtxDestroy, , Handle)
CU_DECLARE(CtxFromGreenCtx, , Handle *, Handle)
CU_DECLARE(GreenCtxStreamCreate, , Stream *, Handle, unsigned, int)
} // namespace cu

namespace {

// A green context of a few multiprocessors, with one stream. The primary context is left current.
struct Green {
  Green() {
    CHECK(cu::use_gpu());
    if (!cu::symbol("cuStreamGetCtx_v2")) skip("the driver is older than CUDA 12.5");
    constexpr int multiprocessors = 1, with_default_stream = 1;
    uint64_t whole[64] = {}, part[64] = {}, rest[64] = {};
    unsigned parts = 1;
    cu::Handle descriptor = nullptr;
    CU(CtxGetCurrent(&primary));
    CU(DeviceGetDevResource(0, whole, multiprocessors));
    CU(DevSmResourceSplitByCount(part, &parts, whole, rest, 0, 16));
    CU(DevResourceGenerateDesc(&descriptor, part, 1));
    CU(GreenCtxCreate(&handle, descriptor, 0, with_default_stream));
    CU(CtxFromGreenCtx(&context, handle));
    CU(GreenCtxStreamCreate(&stream, handle, cu::non_blocking, 0));
  }

  cu::Handle primary = nullptr, handle = nullptr, context = nullptr;
  cu::Stream stream = nullptr;
};

constexpr size_t pieces = 64, bytes = pieces * KiB;

// Downloads the start of the lane's buffer, in pieces that suit the kernel.
void gather(const Copier &copier, const Lane &lane, char *host) {
  std::vector<pinned_copy_t> copies;
  for (size_t end = bytes; end > 0; end -= KiB) copies.push_back({host + end - KiB, on_gpu(lane) + end - KiB, KiB});
  const uint64_t before = copier.stats().gathered_bytes;
  OK(pinned_copy_batch(copier, copies.data(), copies.size(), lane));
  CHECK_EQ(copier.stats().gathered_bytes - before, bytes);
}

// The kernel comes after the lane's earlier work, and its block is in use until then.
void check_kernel(const Copier &copier, Lane &lane) {
  static uint64_t seed = 0;
  cu::Handle before = nullptr, after = nullptr;
  char *source = allocate(bytes), *back = allocate(bytes);
  fill(source, bytes, ++seed);
  CU(CtxGetCurrent(&before));
  // A kernel's first launch in a context may wait for the GPU.
  gather(copier, lane, back);
  OK(pinned_wait(back, PINNED_WAIT_FOREVER));
  lane.hold_up();
  lane.upload(source, bytes);
  gather(copier, lane, back);
  REFUSED(pinned_wait(back, 20000), TIMEOUT, "still uses");
  lane.resume();
  OK(pinned_wait(back, PINNED_WAIT_FOREVER));
  CU(CtxGetCurrent(&after));
  CHECK(holds(back, bytes, seed) && after == before);
}

} // namespace

TEST(a_green_stream_has_the_kernel_whichever_context_is_current, MODERN) {
  const Green green;
  const Copier copier;
  Lane lane(MiB, green.stream, true);
  for (cu::Handle current : {green.primary, green.context}) {
    CU(CtxSetCurrent(current));
    check_kernel(copier, lane);
  }
}

TEST(the_null_stream_is_that_of_the_green_context_that_is_current, MODERN) {
  const Green green;
  const Copier copier;
  Lane lane(MiB, nullptr, true);
  for (cu::Handle current : {green.primary, green.context, green.primary}) {
    CU(CtxSetCurrent(current));
    check_kernel(copier, lane);
  }
}

TEST(a_green_stream_takes_staged_copies_and_the_batch_call, MODERN) {
  const Green green;
  const Copier copier;
  const Lane lane(4 * MiB, green.stream, true);
  const Bytes source = pattern_of(4 * MiB, 1);
  char *back = allocate(4 * MiB);
  const pinned_copy_t halves[] = {{back + 2 * MiB, on_gpu(lane) + 2 * MiB, 2 * MiB}, {back, on_gpu(lane), 2 * MiB}};
  OK(pinned_upload(copier, on_gpu(lane), source.data(), 4 * MiB, lane));
  OK(pinned_copy_batch(copier, halves, 2, lane));
  OK(pinned_wait(back, PINNED_WAIT_FOREVER));
  CHECK(holds(back, 4 * MiB, 1) && copier.stats().staged_bytes == 4 * MiB);
}

TEST(the_kernel_is_captured_on_a_green_stream, MODERN) {
  const Green green;
  const Copier copier;
  const Lane lane(MiB, green.stream, true);
  char *back = allocate(bytes);
  write_gpu(lane, pattern_of(bytes, 1));
  cu::Handle graph = nullptr, executable = nullptr;
  CU(StreamBeginCapture(lane.stream, cu::global_mode));
  gather(copier, lane, back);
  CU(StreamEndCapture(lane.stream, &graph));
  CU(GraphInstantiateWithFlags(&executable, graph, 0));
  CU(GraphLaunch(executable, lane.stream));
  CU(StreamSynchronize(lane.stream));
  CHECK(holds(back, bytes, 1));
}

TEST(a_block_comes_back_after_its_green_context_is_destroyed, MODERN) {
  const Green green;
  Lane lane(MiB, green.stream, true);
  const Pool pool;
  char *block = pool.acquire(MiB);
  lane.hold_up();
  OK(pinned_pool_release_after(pool, block, lane));
  CHECK_EQ(pool.stats().pending_bytes, MiB);
  lane.finish();
  CU(StreamDestroy(green.stream));
  CU(GreenCtxDestroy(green.handle));
  CHECK_EQ(pool.stats().cached_bytes, pool.stats().held_bytes);
}

TEST(free_sync_waits_for_a_green_stream_through_the_primary_context, MODERN) {
  const Green green;
  Lane lane(MiB, green.stream, true);
  CU(CtxSetCurrent(green.context));
  // Its blocks stay cached, so all that is unregistered is the page of a wait.
  const Pool pool([](auto &config) { config.backing = PINNED_BACKING_MAPPED; });
  char *first = pool.acquire(MiB), *block = pool.acquire(MiB);
  OK(pinned_record_use(first, lane));
  OK(pinned_free_sync(first));
  const uint64_t before = is_simulated() ? sim::count("cuMemHostUnregister") : 0;
  lane.hold_up();
  lane.upload(block, MiB);
  const ResumeSoon resume(lane);
  OK(pinned_free_sync(block));
  CHECK(resume.happened());
  if (is_simulated()) CHECK_EQ(sim::count("cuMemHostUnregister") - before, 1);
}
