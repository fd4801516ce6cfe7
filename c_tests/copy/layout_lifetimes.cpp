// A layout keeps its memory alive, and its queued and captured copies outlive it.
#include "support/layout.hpp"

#include <optional>

namespace {

constexpr size_t size = Cache::size;

void one_slot(pinned_pool_config_t &config) { config.block_size = size, config.max_blocks = 1; }

bool is_exhausted(const Pool &pool) {
  void *block = nullptr;
  const pinned_status_t status = pinned_pool_acquire(pool, size, &block);
  return OK(pinned_free(block)), status == PINNED_ERR_EXHAUSTED;
}

// Memory of ours for a layout, whose reuse a test can see. Both ends are as in a `Cache`.
struct Memory {
  Memory() { fill(host, size, 1), write_gpu(lane, device, Bytes(size).data(), size); }
  std::vector<pinned_plane_t> planes() const { return Cache::planes_of(host, device); }
  void release() const { pool.release(host), OK(pinned_device_free(device)); }
  bool is_kept() const { return is_exhausted(pool) && device_stats().pending_bytes == size; }
  bool is_reusable() const { return !is_exhausted(pool) && device_stats().pending_bytes == 0; }
  bool gpu_has(const Ids &sources) const { return Cache::gpu_has(lane, device, sources); }

  Lane lane;
  const Pool pool{one_slot};
  char *host = pool.acquire(size), *device = device_alloc(size);
};

} // namespace

TEST(memory_that_is_freed_under_a_layout_is_kept_and_still_copied, CUDA) {
  for (uint32_t flags : {0u, uint32_t{PINNED_NO_KERNEL}}) {
    const Copier copier([&](auto &config) { config.flags = flags; });
    const Memory memory;
    Layout layout(copier, memory.planes(), 8, 8);
    memory.release();
    CHECK(memory.is_kept() && memory.pool.stats().graph_bytes == size);
    OK(pinned_invalidate());
    OK(layout.upload({3}, {0}, memory.lane));
    CHECK(memory.gpu_has({3}) && memory.is_kept());
    layout.destroy();
    CHECK(memory.is_reusable());
  }
}

TEST(a_synchronous_free_and_the_end_of_a_pool_leave_a_layouts_memory_alive, CUDA) {
  Cache cache;
  const uint64_t held = (OK(pinned_trim(0, nullptr)), process_stats().held_bytes);
  std::optional<Pool> pool(std::in_place, one_slot);
  char *dedicated = allocate(size, PINNED_SHAREABLE), *pooled = pool->acquire(size);
  fill(dedicated, size, 1), fill(pooled, size, 1);
  Layout first(cache.copier, Cache::planes_of(dedicated, cache.device), 8, 8);
  Layout second(cache.copier, Cache::planes_of(pooled, cache.device), 8, 8);
  OK(pinned_free_sync(dedicated)), OK(pinned_free_sync(pooled));
  pool.reset(), OK(pinned_trim(0, nullptr));
  OK(first.upload({2}, {0}, cache.lane)), OK(second.upload({5}, {1}, cache.lane));
  CHECK(cache.gpu_has({2, 5}));
  first.destroy(), second.destroy(), OK(pinned_trim(0, nullptr));
  CHECK_EQ(process_stats().held_bytes, held);
}

TEST(a_range_cannot_be_unregistered_under_a_layout_and_afterwards_waits_for_its_copies, CUDA) {
  Cache cache;
  char *host = map_untouched(size);
  fill(host, size, 1), OK(pinned_register(host, size, 0));
  Layout layout(cache.copier, Cache::planes_of(host, cache.device), 8, 8);
  cache.lane.hold_up();
  OK(layout.upload({7}, {0}, cache.lane));
  REFUSED(pinned_unregister(host), TIMEOUT, "destroy the layout first");
  layout.destroy();
  const ResumeSoon resume(cache.lane);
  OK(pinned_unregister(host));
  CHECK(resume.happened() && cache.gpu_has({7}));
}

TEST(a_wait_for_memory_under_a_layout_waits_for_its_copies_alone, CUDA) {
  Cache cache;
  OK(pinned_wait(cache.host, 0));
  cache.lane.hold_up();
  OK(cache.layout.download({0}, {0}, cache.lane));
  REFUSED(pinned_wait(cache.host, 0), TIMEOUT, "the GPU still uses it");
  cache.lane.resume();
  OK(pinned_wait(cache.host, PINNED_WAIT_FOREVER));
  CHECK(Bytes(cache.host, cache.host + 4 * Cache::piece) == Bytes(4 * Cache::piece));
}

TEST(a_layout_is_destroyed_without_a_wait_and_its_memory_waits_for_every_stream, CUDA) {
  const Copier copier;
  for (bool release_first : {true, false}) {
    Memory memory;
    Lane other;
    const uint64_t in_use = process_stats().in_use_bytes;
    Layout layout(copier, memory.planes(), 8, 8);
    memory.lane.hold_up(), other.hold_up();
    OK(layout.upload({1}, {0}, memory.lane)), OK(layout.upload({6}, {1}, other));
    if (release_first) memory.release();
    layout.destroy();
    if (!release_first) memory.release();
    CHECK(memory.is_kept() && memory.pool.stats().graph_bytes == 0);
    memory.lane.finish();
    CHECK(memory.is_kept());
    const ResumeSoon resume(other);
    void *again = nullptr;
    OK(acquire_within(memory.pool, size, PINNED_WAIT_FOREVER, &again));
    CHECK(resume.happened() && memory.gpu_has({1, 6}));
    // Asking for the statistics collects the layout's table.
    CHECK(copier.stats().staging_in_use_bytes == 0 && process_stats().in_use_bytes == in_use);
    memory.pool.release(again);
  }
}

TEST(a_graph_replays_with_new_ids_after_the_layout_and_the_copier_are_gone, CUDA) {
  std::optional<Copier> copier(std::in_place);
  const Memory memory;
  const Lane &lane = memory.lane;
  Layout layout(*copier, memory.planes(), 8, 8);
  memory.release();
  const cu::Handle graph = capture(lane, [&] {
    const Ids places = {0, 1};
    OK(layout.upload(blocks_at(on_gpu(lane), places.data(), 2), lane));
    OK(layout.upload({7}, {2}, lane));
  });
  auto replay = [&](const Ids &ids) {
    write_gpu(lane, on_gpu(lane), ids.data(), 16), CU(GraphLaunch(graph, lane.stream));
  };
  CHECK(memory.gpu_has({}));
  layout.destroy(), replay({4, 8});
  CHECK(memory.gpu_has({4, -1, 7}) && copier->stats().out_of_range_ids == 1);

  copier.reset(), OK(pinned_trim(0, nullptr));
  // Blocks that were given back too early would be among these.
  std::vector<char *> others(64);
  for (char *&block : others) block = allocate(512), std::memset(block, 0x7F, 512);
  replay({9, 3});
  CHECK(memory.gpu_has({4, 3, 7}) && memory.is_kept());
  for (char *block : others) CHECK(Bytes(block, block + 512) == Bytes(512, 0x7F)), OK(pinned_free(block));
  CU(GraphExecDestroy(graph));
  CHECK(eventually([&] { return memory.is_reusable() && process_stats().pending_bytes == 0; }));
}

TEST(a_graph_captures_blocks_without_the_kernel, CUDA) {
  const Cache cache([](auto &config) { config.flags = PINNED_NO_KERNEL; });
  const cu::Handle graph = capture(cache.lane, [&] { OK(cache.layout.upload({5, 2}, {0, 1}, cache.lane)); });
  CHECK(cache.gpu_has({}));
  CU(GraphLaunch(graph, cache.lane.stream));
  CHECK(cache.gpu_has({5, 2}));
  CU(GraphExecDestroy(graph));
}

TEST(a_layout_outlives_its_copier_and_the_last_one_frees_the_staging, CUDA) {
  std::optional<Copier> copier(std::in_place);
  Memory memory;
  Layout first(*copier, memory.planes(), 8, 8), second(*copier, memory.planes(), 8, 8);
  memory.lane.hold_up();
  OK(first.upload({2}, {0}, memory.lane));
  const ResumeSoon resume(memory.lane);
  copier.reset();
  CHECK(resume.happened());
  first.destroy();
  OK(second.upload({4}, {1}, memory.lane));
  second.destroy();
  CHECK(memory.gpu_has({2, 4}));
  memory.release();
  CHECK(memory.is_reusable() && process_stats().in_use_bytes == 0);
}
