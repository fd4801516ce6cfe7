// Making and ending a copier, and what it refuses.
#include "support/copier.hpp"

#include <sys/mman.h>
#include <unistd.h>

static pinned_status_t try_copier(const Configure<pinned_copier_config_t> &configure) {
  pinned_copier_config_t config = PINNED_INIT(pinned_copier_config_t);
  configure(config);
  pinned_copier_t *copier = nullptr;
  const pinned_status_t status = pinned_copier_create(&config, &copier);
  return OK(pinned_copier_destroy(copier)), status;
}

TEST(a_bad_copy_is_refused_before_anything_is_queued, CUDA) {
  const Copier copier;
  const Lane lane(4 * MiB);
  char *gpu = on_gpu(lane), *host = map_untouched(8 * MiB), *read_only = map_untouched(MiB);
  OK(pinned_register(read_only, MiB, PINNED_READ_ONLY));
  munmap(host + 7 * MiB, MiB);
  REFUSED(pinned_upload(nullptr, gpu, host, 1, lane), INVALID_ARGUMENT, "copier is NULL");
  REFUSED(pinned_upload(copier, nullptr, host, 1, lane), INVALID_ARGUMENT, "NULL");
  REFUSED(pinned_download(copier, nullptr, gpu, 1, lane), INVALID_ARGUMENT, "NULL");
  REFUSED(pinned_upload(copier, gpu, host, SIZE_MAX, lane), INVALID_ARGUMENT, "end of memory");
  REFUSED(pinned_upload(copier, host, gpu, 1, lane), INVALID_ARGUMENT, "is not GPU memory");
  REFUSED(pinned_upload(copier, gpu, gpu + 1, 1, lane), INVALID_ARGUMENT, "is GPU memory");
  REFUSED(pinned_upload(copier, gpu + 1, host, 4 * MiB, lane), INVALID_ARGUMENT, "ends after 4194303");
  REFUSED(pinned_download(copier, read_only, gpu, 1, lane), INVALID_ARGUMENT, "read-only");
  REFUSED(pinned_upload(copier, gpu, host + 5 * MiB, 2 * MiB + 1, lane), INVALID_ARGUMENT, "not mapped");
  OK(pinned_upload(copier, nullptr, nullptr, 0, lane));
  CHECK_EQ(copier.bytes_copied(), 0);
}

TEST(a_copier_has_all_it_needs_from_its_creation_to_its_end, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane(8 * MiB);
  Bytes memory = pattern_of(7 * MiB, 5);
  auto copying_threads = [] {
    return std::system(("grep -qs pinned-copy /proc/" + std::to_string(getpid()) + "/task/*/comm").c_str()) == 0;
  };
  std::optional<Copier> copier(std::in_place);
  const pinned_copier_stats_t limits = copier->stats();
  CHECK(limits.threads == 3 && limits.gpu == 0 && limits.flags == 0 && limits.staging_bytes <= 128 * MiB);
  CHECK(eventually(copying_threads));
  OK(pinned_trim(0, nullptr));
  const pinned_stats_t before = process_stats();
  lane.hold_up();
  OK(pinned_upload(*copier, on_gpu(lane), memory.data(), memory.size(), lane));
  CHECK(before.held_bytes == limits.staging_bytes && process_stats().driver_ns == before.driver_ns);
  const ResumeSoon resume(lane);
  copier.reset();
  CHECK(resume.happened() && lane.received(memory.size(), 5));
  CHECK(process_stats().held_bytes == 0 && eventually([&] { return !copying_threads(); }));
}

TEST(a_copiers_settings_are_checked, ANY) {
  REFUSED(try_copier([](auto &it) { it.staging_bytes = MiB - 1; }), INVALID_ARGUMENT, "staging_bytes");
  REFUSED(try_copier([](auto &it) { it.staging_bytes = SIZE_MAX; }), TOO_LARGE, "more than any machine");
  REFUSED(try_copier([](auto &it) { it.threads = UINT32_MAX; }), INVALID_ARGUMENT, "threads");
  REFUSED(try_copier([](auto &it) { it.flags = PINNED_ZERO; }), INVALID_ARGUMENT, "does not apply to a copier");
  REFUSED(try_copier([](auto &it) { it.flags = PINNED_CACHED_STORES | PINNED_STREAMING_STORES; }), INVALID_ARGUMENT,
          "drop one");
  if (!has_cuda()) return REFUSED(try_copier([](auto &) {}), NO_DRIVER, "a copier needs one");
  REFUSED(try_copier([](auto &it) { it.gpu_kind = PINNED_GPU_ORDINAL, it.gpu = 99; }), INVALID_ARGUMENT, "no GPU 99");
  check_nothing_is_held();
}

TEST(a_fault_of_the_gpu_ends_a_copy_with_an_error, SIMS) {
  CHECK(cu::use_gpu());
  pinned_copier_t *copier = nullptr;
  OK(pinned_copier_create(nullptr, &copier));
  Lane lane(8 * MiB);
  Bytes memory(8 * MiB);
  lane.hold_up();
  std::thread fault([&] { std::this_thread::sleep_for(100ms), sim::fault_gpu(); });
  REFUSED(pinned_download(copier, memory.data(), on_gpu(lane), memory.size(), lane), CUDA, "ILLEGAL_ADDRESS");
  fault.join(), lane.resume();
  REFUSED(pinned_copier_destroy(copier), CUDA, "destroyed");
  CHECK_EQ(process_stats().quarantined_bytes, process_stats().held_bytes);
}

TEST(a_copy_keeps_to_blocks_that_are_out, CUDA) {
  const Copier copier;
  const Lane lane(80 * MiB);
  for (uint32_t backing : backings()) {
    Pool pool([&](auto &it) { set_backing(it, backing); });
    char *block = pool.acquire(4 * MiB), *other = allocate(1);
    for (size_t beyond : {size_t{100}, 4 * MiB})
      REFUSED(pinned_upload(copier, on_gpu(lane), block, 4 * MiB + beyond, lane), INVALID_ARGUMENT,
              "run past the block");
    REFUSED(pinned_upload(copier, other, block, 1, lane), INVALID_ARGUMENT, "is not GPU memory");
    pool.release(block);
    for (size_t size : {size_t{1}, 4 * MiB})
      REFUSED(pinned_download(copier, block, on_gpu(lane), size, lane), UNKNOWN_POINTER, "may have been released");
    if (backing != PINNED_BACKING_MAPPED) continue;
    pool.trim();
    for (size_t size : {size_t{1}, 4 * MiB})
      REFUSED(pinned_upload(copier, on_gpu(lane), block, size, lane), UNKNOWN_POINTER, "may have been released");
  }
  CHECK_EQ(copier.bytes_copied(), 0);
}
