// What a layout refuses, where its ids may be, what a call costs, and how it does without the kernel.
#include "support/instructions.hpp"
#include "support/layout.hpp"

#include <numeric>
#include <sys/mman.h>

namespace {

Ids first_ids(size_t count) {
  Ids ids(count);
  return std::iota(ids.begin(), ids.end(), 0), ids;
}

void without_kernel(pinned_copier_config_t &config) { config.flags = PINNED_NO_KERNEL; }

} // namespace

TEST(a_bad_layout_is_refused_with_the_plane_and_the_cause, CUDA) {
  const Copier copier;
  char *host = allocate(MiB), *device = device_alloc(MiB), *pageable = map_untouched(MiB), *freed = allocate(KiB);
  OK(pinned_free(freed));
  const pinned_plane_t good{host, KiB, device, KiB, KiB};
  const uint64_t in_use = process_stats().in_use_bytes;
  pinned_layout_t *layout = nullptr;
  const std::pair<pinned_plane_t, const char *> cases[] = {
      {{nullptr, KiB, device, KiB, KiB}, "planes[1]: host: a pointer is NULL"},
      {{host, KiB, nullptr, KiB, KiB}, "planes[1]: device: a pointer is NULL"},
      {{host, KiB - 1, device, KiB, KiB}, "host_stride is 1023"},
      {{host, KiB, device, 0, KiB}, "device_stride is 0"},
      {{host, SIZE_MAX / 2, device, KiB, KiB}, "the end of memory"},
      {{pageable, KiB, device, KiB, KiB}, "is pageable"},
      {{device, KiB, device, KiB, KiB}, "has to be host memory"},
      {{host, KiB, host, KiB, KiB}, "is not GPU memory"},
      {{host + MiB - 4 * KiB + 1, KiB, device, KiB, KiB}, "run past the block"},
      {{host, KiB, device + MiB - 4 * KiB + 1, KiB, KiB}, "planes[1]: device"},
  };
  for (const auto &[bad, cause] : cases)
    REFUSED(try_layout(copier, {good, bad}, 4, 4, &layout), INVALID_ARGUMENT, cause);
  REFUSED(try_layout(copier, {good, {freed, 1, device, 1, 1}}, 4, 4, &layout), UNKNOWN_POINTER, "planes[1]");
  REFUSED(try_layout(copier, {}, 4, 4, &layout), INVALID_ARGUMENT, "plane_count is 0");
  REFUSED(try_layout(copier, {good}, 0, 4, &layout), INVALID_ARGUMENT, "host_blocks is 0");
  REFUSED(try_layout(copier, {good}, 4, SIZE_MAX, &layout), INVALID_ARGUMENT, "device_blocks");
  REFUSED(try_layout(nullptr, {good}, 4, 4, &layout), INVALID_ARGUMENT, "copier is NULL");
  REFUSED(pinned_layout_create(copier, nullptr, &layout), INVALID_ARGUMENT, "config is NULL");
  OK(pinned_layout_destroy(nullptr));

  // The good plane was checked each time, and nothing holds it.
  CHECK_EQ(process_stats().in_use_bytes, in_use);
  OK(pinned_free(host)), OK(pinned_device_free(device));
  CHECK_EQ(process_stats().pending_bytes + device_stats().pending_bytes, 0);
}

TEST(a_bad_call_on_a_layout_is_refused_and_moves_nothing, CUDA) {
  const Cache cache;
  const Layout &layout = cache.layout;
  const Lane &lane = cache.lane;
  REFUSED(layout.upload({0, 1, 8}, {0, 1, 2}, lane), INVALID_ARGUMENT, "host_ids[2] is 8, but host_blocks is 8");
  REFUSED(layout.upload({0, 1}, {0, 1LL << 32}, lane), INVALID_ARGUMENT, "device_ids[1] is 4294967296");
  char *unmapped = map_untouched(64 * KiB);
  CHECK_EQ(munmap(unmapped, 64 * KiB), 0);
  const Ids ids = {0, 1};
  auto call = [&](const Configure<pinned_blocks_t> &configure) {
    pinned_blocks_t blocks = blocks_at(ids.data(), ids.data(), 2);
    return configure(blocks), layout.upload(blocks, lane);
  };
  REFUSED(call([&](auto &it) { it.device_ids = unmapped; }), INVALID_ARGUMENT, "not all mapped");
  // A real driver leaves the addresses of freed GPU memory like this.
  char *inaccessible = map_untouched(64 * KiB);
  CHECK_EQ(mprotect(inaccessible, 64 * KiB, PROT_NONE), 0);
  REFUSED(call([&](auto &it) { it.host_ids = inaccessible; }), INVALID_ARGUMENT, "may have been freed");
  REFUSED(call([](auto &it) { it.host_ids = nullptr; }), INVALID_ARGUMENT, "host_ids: a pointer is NULL");
  REFUSED(call([&](auto &it) { it.host_ids = on_gpu(lane) + 4; }), INVALID_ARGUMENT, "not aligned");
  REFUSED(call([&](auto &it) { it.host_ids = cache.device + Cache::size - 8; }), INVALID_ARGUMENT, "host_ids");
  REFUSED(call([](auto &it) { it.count = SIZE_MAX; }), INVALID_ARGUMENT, "count is");
  REFUSED(call([](auto &it) { it.id_size = 2; }), INVALID_ARGUMENT, "id_size is 2");
  REFUSED(call([](auto &it) { it.first_plane = 5; }), INVALID_ARGUMENT, "has 4 planes");
  REFUSED(call([](auto &it) { it.first_plane = 1, it.plane_count = SIZE_MAX; }), INVALID_ARGUMENT, "has 4 planes");
  REFUSED(call([](auto &it) { it.struct_size = 0; }), INVALID_ARGUMENT, "struct_size");
  REFUSED(pinned_download_blocks(layout, nullptr, lane), INVALID_ARGUMENT, "blocks is NULL");
  REFUSED(pinned_download_blocks(nullptr, nullptr, lane), INVALID_ARGUMENT, "layout is NULL");

  OK(layout.upload(blocks_at(nullptr, nullptr, 0), lane));
  OK(call([](auto &it) { it.first_plane = 4; }));
  OK(layout.upload({-1, 99}, {99, INT64_MIN}, lane));
  CHECK(cache.gpu_has({}) && cache.copier.bytes_copied() == 0);
}

TEST(ids_in_host_memory_are_consumed_before_the_call_returns, CUDA) {
  Cache cache;
  Ids pageable = {3, 5};
  auto *pinned = reinterpret_cast<int64_t *>(allocate(16));
  pinned[0] = 1, pinned[1] = 0;
  cache.lane.hold_up();
  OK(cache.layout.upload(blocks_at(pageable.data(), pinned, 2), cache.lane));
  pageable = {0, 0}, pinned[0] = pinned[1] = 7;
  OK(pinned_wait(pinned, 0)), OK(pinned_free(pinned));
  CHECK(cache.lane.is_busy());
  cache.lane.finish();
  CHECK(cache.gpu_has({5, 3}));
}

TEST(ids_in_gpu_memory_are_read_in_stream_order_and_those_out_of_range_are_counted, CUDA) {
  Cache cache;
  const Ids ids = {2, 8, 4, 1LL << 32, -1, 6, // The host's.
                   0, 1, 9, 8,         99, 3};
  char *source = allocate(KiB), *on_device = device_alloc(KiB);
  std::memcpy(source, ids.data(), 96);
  cache.lane.hold_up();
  CU(MemcpyHtoDAsync(cu::DevicePointer(on_device), source, 96, cache.lane.stream));
  OK(cache.layout.upload(blocks_at(on_device, on_device + 48, 6), cache.lane));
  OK(pinned_device_free(on_device));
  CHECK(device_stats().pending_bytes == KiB && cache.copier.stats().out_of_range_ids == 0);
  cache.layout.destroy();
  cache.lane.finish();
  CHECK(cache.gpu_has({2, -1, -1, 6}));
  for (int again = 0; again < 2; again++) CHECK_EQ(cache.copier.stats().out_of_range_ids, 4);
  OK(pinned_free(source));
}

TEST(a_bad_id_is_counted_once_however_long_its_block_and_however_many_its_planes, CUDA) {
  const Copier copier;
  const Lane lane(8 * MiB);
  char *host = allocate(4 * MiB), *ids = on_gpu(lane) + 4 * MiB;
  const Layout layout(copier, block_major(host, on_gpu(lane), 1024, 2 * KiB, 2), 2, 2);
  write_gpu(lane, ids, Ids{2, 0, 3, 0, 1, 1}.data(), 48);
  OK(layout.download(blocks_at(ids, ids + 24, 3), lane));
  CU(StreamSynchronize(lane.stream));
  CHECK_EQ(copier.stats().out_of_range_ids, 2);
  OK(pinned_free(host));
}

TEST(blocks_move_without_a_wait_when_all_the_staging_is_taken, CUDA) {
  Cache cache([](auto &config) { config.staging_bytes = MiB; });
  take_all_staging(cache.copier, cache.lane);
  OK(cache.layout.upload({7, 6}, {0, 1}, cache.lane));
  CHECK(cache.lane.is_busy());
  cache.lane.finish();
  CHECK(cache.gpu_has({7, 6}));
}

TEST(a_call_is_one_launch_whose_cost_does_not_grow_with_the_planes, SIM) {
  const Copier copier;
  Lane lane(8 * MiB);
  char *host = allocate(8 * MiB);
  const Layout few(copier, block_major(host, on_gpu(lane), 1, 16, 1000), 1000, 1000);
  const Layout many(copier, block_major(host, on_gpu(lane), 500, 16, 1000), 1000, 1000);
  const Ids ids = first_ids(1000);
  lane.hold_up();
  auto calls = [&](const char *prefix, const Layout &layout, size_t count) {
    const uint64_t before = sim::count(prefix);
    OK(layout.upload(blocks_at(ids.data(), ids.data(), count), lane));
    return sim::count(prefix) - before;
  };
  CHECK(calls("cuLaunchKernel", many, 20) == 1 && calls("cuMemcpy", many, 1) == 0);
  CHECK_EQ(calls("cuEventRecord", many, 20), 1);
  CHECK_EQ(calls("cuPointerGetAttributes", many, 20), calls("cuPointerGetAttributes", few, 1000));
  auto work = [&](const Layout &layout) {
    return count_instructions([&] { OK(layout.upload(blocks_at(ids.data(), ids.data(), 5), lane)); });
  };
  const uint64_t for_few = work(few);
  CHECK_LE(work(many), for_few * 3 / 2);
  lane.finish();
  OK(pinned_free(host));
}

namespace spanning {

constexpr size_t slot = 64 * KiB, slots = 8, size = slots * slot;

void check_round_trips(char *host) {
  const Lane lane;
  static uint64_t seed = 0;
  for (uint32_t flags : {0u, uint32_t{PINNED_NO_KERNEL}})
    for (size_t planes : {1, 16}) {
      const Copier copier([&](auto &config) { config.flags = flags; });
      const Layout layout(copier, block_major(host, on_gpu(lane), planes, slot / planes, slots), slots, slots);
      const Ids order = planes == 1 ? first_ids(slots) : Ids{7, 5, 3, 1, 0, 2, 4, 6};
      fill(host, size, ++seed), OK(layout.upload(order, first_ids(slots), lane));
      CU(StreamSynchronize(lane.stream));
      std::memset(host, 0, size), OK(layout.download(order, first_ids(slots), lane));
      CU(StreamSynchronize(lane.stream));
      CHECK(holds(host, size, seed));
    }
}

void check_registrations_that_meet_at(size_t seam) {
  char *host = map_untouched(size);
  OK(pinned_register(host, seam, 0)), OK(pinned_register(host + seam, size - seam, 0));
  check_round_trips(host);
  OK(pinned_unregister(host)), OK(pinned_unregister(host + seam));
}

TEST(the_hosts_end_may_span_chunks_and_the_slots_of_a_pool, CUDA) {
  CHECK(cu::use_gpu());
  const Pool pool([](auto &config) { config.block_size = slot, config.initial_blocks = config.max_blocks = slots; });
  std::vector<char *> all(slots);
  for (char *&it : all) it = pool.acquire(slot);
  check_round_trips(*std::min_element(all.begin(), all.end()));
  for (char *it : all) pool.release(it);
  check_registrations_that_meet_at(slot + 96);
}

TEST(two_registrations_may_meet_inside_one_load_of_the_kernel, CUDA) {
  CHECK(cu::use_gpu());
  check_registrations_that_meet_at(slot + 100);
}

} // namespace spanning

TEST(read_only_host_memory_allows_only_uploads, CUDA) {
  const Copier copier;
  const Lane lane;
  char *host = map_untouched(64 * KiB);
  fill(host, 64 * KiB, 1);
  OK(pinned_register(host, 64 * KiB, PINNED_READ_ONLY));
  Layout layout(copier, block_major(host, on_gpu(lane), 1, KiB, 64), 64, 64);
  REFUSED(layout.download({0}, {0}, lane), INVALID_ARGUMENT, "read-only");
  CHECK(std::strstr(pinned_last_error(), "planes[0]: "));
  OK(layout.upload(first_ids(64), first_ids(64), lane));
  CHECK(lane.received(64 * KiB, 1));
  layout.destroy(), OK(pinned_unregister(host));
}

TEST(without_the_kernel_ids_on_the_gpu_are_refused_with_the_reason, CUDA) {
  auto check = [](const Layout &layout, const Lane &lane, const char *reason) {
    const Ids ids = {0};
    REFUSED(layout.upload(blocks_at(ids.data(), on_gpu(lane), 1), lane), UNSUPPORTED, reason);
    OK(layout.upload({4}, {0}, lane));
    CU(StreamSynchronize(lane.stream));
  };
  const Cache forbidden(without_kernel), elsewhere, managed;
  check(forbidden.layout, forbidden.lane, "PINNED_NO_KERNEL");

  char *host = managed_memory(Cache::size);
  std::memcpy(host, managed.host, Cache::size);
  check(Layout(managed.copier, Cache::planes_of(host, managed.device), 8, 8), managed.lane, "cannot reach");

  cu::Handle other = nullptr;
  CU(CtxCreate(&other, 0, 0));
  check(elsewhere.layout, Lane(), "not of the primary context");
  CHECK(cu::use_gpu());
  for (const Cache *cache : {&forbidden, &elsewhere, &managed})
    CHECK(cache->gpu_has({4}) && cache->copier.stats().gathered_bytes == 0);
}

TEST(the_driver_gets_a_2d_copy_for_each_block_or_else_one_batch_of_runs, SIM) {
  const Copier copier(without_kernel);
  const Lane lane;
  char *host = allocate(MiB);
  std::vector<pinned_plane_t> planes = block_major(host, on_gpu(lane), 16, 256, 64);
  auto check = [&](const Ids &ids, uint64_t strided, uint64_t batches) {
    const uint64_t before[] = {sim::count("cuMemcpy2D"), sim::count("cuMemcpyBatch"), sim::count("cuMemcpy")};
    OK(Layout(copier, planes, 64, 64).upload(ids, ids, lane));
    CHECK(sim::count("cuMemcpy2D") - before[0] == strided && sim::count("cuMemcpyBatch") - before[1] == batches);
    CHECK_EQ(sim::count("cuMemcpy") - before[2], strided + batches);
  };
  check({9, 3, 5}, 3, 0);
  std::swap(planes[3], planes[4]);
  check({9, 3, 5}, 0, 1);
  // Consecutive blocks of a layer-major cache are one range in each plane.
  for (size_t i = 0; i < 16; i++) planes[i] = {host + i * 16 * KiB, 256, on_gpu(lane) + i * 16 * KiB, 256, 256};
  check(first_ids(64), 0, 1);
  OK(pinned_free(host));
}

TEST(the_kernel_uses_the_device_address_of_registered_memory, SIMS) {
  setenv("SIM_SAME_ADDRESS", "0", 1);
  const Cache cache;
  char *host = map_untouched(Cache::size);
  std::memcpy(host, cache.host, Cache::size), OK(pinned_register(host, Cache::size, 0));
  OK(Layout(cache.copier, Cache::planes_of(host, cache.device), 8, 8).upload({6, 2}, {0, 1}, cache.lane));
  CHECK(cache.gpu_has({6, 2}) && cache.copier.stats().gathered_bytes > 0);
  OK(pinned_unregister(host));
}

TEST(the_gpus_end_has_to_be_of_the_copiers_gpu, SIM) {
  setenv("SIM_DEVICES", "2", 1);
  const Cache cache;
  char *other = device_alloc(Cache::size, 1);
  pinned_layout_t *layout = nullptr;
  REFUSED(try_layout(cache.copier, Cache::planes_of(cache.host, other), 8, 8, &layout), INVALID_ARGUMENT, "of GPU 1");
  REFUSED(cache.layout.upload(blocks_at(other, other, 1), cache.lane), INVALID_ARGUMENT, "another GPU");
}

TEST(threads_share_a_layout, CUDA) {
  const Cache cache;
  const Lane lanes[4];
  on_threads(4, [&](int thread) {
    CHECK(cu::use_gpu());
    for (int64_t round = 0; round < 50; round++)
      OK(cache.layout.upload({(round + thread) % 8}, {thread}, lanes[thread]));
  });
  OK(pinned_wait(cache.host, PINNED_WAIT_FOREVER));
  CHECK(cache.gpu_has({1, 2, 3, 4}));
}
