// Buffers on a GPU, and their cache.
#include "support/copier.hpp"

namespace {

pinned_status_t try_device_alloc(size_t size, int gpu = 0) {
  pinned_device_buffer_t buffer = PINNED_INIT(pinned_device_buffer_t);
  return pinned_device_alloc(gpu, size, &buffer);
}

} // namespace

TEST(a_device_buffer_is_written_and_read_within_its_bounds, CUDA) {
  const Copier copier;
  const Lane lane;
  const size_t size = MiB + 1;
  char *buffer = device_alloc(size), *empty = device_alloc(0);
  Bytes bytes = pattern_of(size + 1, 1), back(size);
  OK(pinned_device_write(copier, buffer, 0, bytes.data(), size, lane));
  OK(pinned_device_write(copier, buffer, 5, bytes.data(), size - 5, lane));
  OK(pinned_device_read(copier, back.data(), buffer, 5, size - 5, lane));
  CHECK(holds(back.data(), size - 5, 1) && holds(read_gpu(lane, buffer, 5).data(), 5, 1));
  OK(pinned_device_read(copier, nullptr, buffer, size, 0, lane)),
      OK(pinned_device_write(copier, empty, 0, nullptr, 0, lane));
  for (auto [offset, bytes_asked] :
       {std::pair{size, size_t{1}}, {size + 1, 0}, {1, size}, {SIZE_MAX, 2}, {2, SIZE_MAX}}) {
    REFUSED(pinned_device_read(copier, back.data(), buffer, offset, bytes_asked, lane), INVALID_ARGUMENT, "run past");
    REFUSED(pinned_device_write(copier, buffer, offset, back.data(), bytes_asked, lane), INVALID_ARGUMENT, "run past");
  }
  REFUSED(pinned_device_read(copier, back.data(), empty, 0, 1, lane), INVALID_ARGUMENT, "run past");
  REFUSED(pinned_upload(copier, buffer, bytes.data(), size + 1, lane), INVALID_ARGUMENT, "past the end");
  REFUSED(pinned_device_read(copier, back.data(), on_gpu(lane), 0, 1, lane), UNKNOWN_POINTER, "no device buffer");

  REFUSED(pinned_device_free(buffer + 1), INNER_POINTER, "by its start");
  REFUSED(pinned_device_free(back.data()), UNKNOWN_POINTER, "no device buffer");
  OK(pinned_device_free(buffer)), OK(pinned_device_free(empty));
  REFUSED(pinned_device_free(buffer), DOUBLE_FREE, "already freed");
  REFUSED(pinned_upload(copier, buffer, bytes.data(), 1, lane), INVALID_ARGUMENT, "was freed");
}

TEST(a_device_buffer_is_on_the_gpu_that_was_chosen, SIMS) {
  setenv("SIM_DEVICES", "4", 1);
  device_alloc(0, 2);
  char *buffer = device_alloc(1000, 3);
  pinned_device_buffer_t found = PINNED_INIT(pinned_device_buffer_t);
  OK(pinned_device_query(buffer + 999, &found));
  CHECK(found.ptr == buffer && found.size == 1000 && found.gpu == 3);
  REFUSED(pinned_device_query(buffer + 1000, &found), UNKNOWN_POINTER, "no device buffer");
  unsigned flags = 0;
  int active = 0;
  CU(DevicePrimaryCtxGetState(0, &flags, &active));
  OK(pinned_device_free(buffer));
  CHECK(!active && device_alloc(1000, 1) != buffer && device_stats(3).cached_bytes == 1024);
  for (int gpu : {-1, 4}) REFUSED(try_device_alloc(0, gpu), INVALID_ARGUMENT, "");
}

TEST(without_a_gpu_there_are_no_device_buffers, NONE) { REFUSED(try_device_alloc(1), NO_DRIVER, "no usable CUDA GPU"); }

TEST(the_closest_idle_device_buffer_is_reused, CUDA) {
  char *small = device_alloc(10 * KiB), *middle = device_alloc(14 * KiB), *large = device_alloc(MiB);
  for (char *buffer : {large, small, middle}) OK(pinned_device_free(buffer));
  CHECK(device_alloc(9 * KiB) == small && device_alloc(9 * KiB) == middle && device_alloc(9 * KiB) != large);
  const pinned_stats_t stats = device_stats();
  CHECK(stats.hits == 2 && stats.misses == 4 && stats.requested_bytes == 27 * KiB && stats.in_use_blocks == 3);
  CHECK(stats.cached_bytes == MiB && stats.largest_free_bytes == MiB && stats.peak_held_bytes == stats.held_bytes);
  size_t released = 0;
  OK(pinned_device_trim(0, 0, &released));
  CHECK(released == MiB && process_stats().held_bytes == 0);
  if (is_simulated()) CHECK_EQ(sim::count("device_bytes"), 33 * KiB);
}

TEST(a_device_buffer_is_not_reused_while_a_stream_uses_it, CUDA) {
  const Copier copier;
  Lane lane;
  char *host = allocate(KiB);
  const std::function<void(char *)> uses[] = {
      [&](char *it) { OK(pinned_device_write(copier, it, 0, host, KiB, lane)), OK(pinned_device_free(it)); },
      [&](char *it) { OK(pinned_download(copier, host, it + 1, 1, lane)), OK(pinned_device_free(it)); },
      [&](char *it) { OK(pinned_device_record_use(it + 1, lane)), OK(pinned_device_free(it)); },
      [&](char *it) { OK(pinned_device_free_after(it, lane)); }};
  for (const auto &use : uses) {
    char *buffer = device_alloc(KiB);
    lane.hold_up();
    use(buffer);
    size_t released = 1;
    OK(pinned_device_trim(0, 0, &released));
    CHECK(released == 0 && device_stats().pending_bytes == KiB && device_alloc(KiB) != buffer && lane.is_busy());
    lane.finish();
    CHECK_EQ(device_alloc(KiB), buffer);
  }
}

TEST(device_buffers_keep_to_their_limits, CUDA) {
  OK(pinned_device_set_limits(0, 4 * MiB, 0));
  REFUSED(try_device_alloc(4 * MiB + 1), TOO_LARGE, "pinned_device_set_limits");
  char *one = device_alloc(MiB), *two = device_alloc(2 * MiB);
  OK(pinned_device_free(one));
  REFUSED(try_device_alloc(3 * MiB), EXHAUSTED, "2 MiB of it in use");
  CHECK_EQ(device_stats().cached_bytes, MiB);
  OK(pinned_device_free(two)), OK(pinned_device_free(device_alloc(4 * MiB)));
  // Each thread has at most 1 MiB at a time, so none may be refused.
  on_threads(4, [](int thread) {
    for (size_t i = 0; i < 200; i++)
      OK(pinned_device_free(device_alloc(1 + (400 * KiB >> (i + thread) % 9) + i * 512)));
  });
  CHECK(device_stats().peak_held_bytes <= 4 * MiB && device_stats().in_use_bytes == 0);
  OK(pinned_device_set_limits(0, 0, PINNED_KEEP_NONE));
  device_alloc(5 * MiB);
  CHECK_EQ(device_stats().held_bytes, 5 * MiB);
  REFUSED(try_device_alloc(size_t{1} << 46), OUT_OF_MEMORY, "cuMemAlloc");
}

TEST(without_limits_no_device_buffer_goes_back_unasked, SIMS) {
  std::atomic<bool> done = false;
  on_threads(2, [&](int thread) {
    while (thread == 0 && !done) OK(pinned_device_free(device_alloc(MiB)));
    for (int i = 0; thread == 1 && i < 2000; i++) device_alloc(1);
    done = true;
  });
  CHECK_EQ(sim::count("cuMemFree"), 0);
}

TEST(idle_device_buffers_make_room_when_the_gpu_is_full, SIMS) {
  OK(pinned_device_free(device_alloc(KiB)));
  sim::fail("cuMemAlloc", cu::out_of_memory, 1);
  device_alloc(MiB);
  CHECK(device_stats().held_bytes == MiB && sim::count("device_bytes") == MiB);
}

TEST(after_a_reset_a_new_copier_and_new_device_buffers_work, CUDA) {
  std::optional<Copier> copier(std::in_place);
  OK(pinned_device_free(device_alloc(MiB))), device_alloc(KiB);
  CU(DevicePrimaryCtxReset(0));
  OK(pinned_invalidate());
  CHECK_EQ(device_stats().held_bytes, 0);
  copier.reset(), copier.emplace();
  const Lane lane;
  char *buffer = device_alloc(MiB), *host = allocate(MiB);
  fill(host, 100, 1);
  std::vector<pinned_copy_t> copies;
  for (size_t i = 0; i < 20; i++) copies.push_back({buffer + i * KiB, host, 100});
  OK(pinned_copy_batch(*copier, copies.data(), copies.size(), lane));
  CHECK(holds(read_gpu(lane, buffer + 19 * KiB, 100).data(), 100, 1) && copier->stats().gathered_bytes == 2000);
}

TEST(device_statistics_add_up_while_queries_fail_and_recover, SIM) {
  CHECK(cu::use_gpu());
  Lane lane;
  std::vector<pinned_device_buffer_t> buffers(3000, PINNED_INIT(pinned_device_buffer_t));
  for (auto &buffer : buffers) OK(pinned_device_alloc(0, 512, &buffer));
  void *host = allocate(1);
  lane.hold_up();
  for (auto &buffer : buffers) OK(pinned_device_free_after(buffer.ptr, lane));
  OK(pinned_record_use(host, lane));
  std::atomic<bool> done = false;
  std::thread flapping([&] {
    while (!done) sim::fail("cuEventQuery", 0, 1, 999), pinned_wait(host, 0), sim::heal(), pinned_wait(host, 0);
  });
  for (int round = 0; round < 200; round++) {
    pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
    OK(pinned_device_stats(0, &stats));
    CHECK_EQ(stats.pending_bytes + stats.quarantined_bytes, stats.held_bytes);
  }
  done = true;
  flapping.join();
  lane.finish();
}
