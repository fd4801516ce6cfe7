// pinned_copy_batch, and copies under graph capture.
#include "support/mirror.hpp"

#include <sys/mman.h>

namespace cu {
CU_DECLARE(MemAllocAsync, , char **, size_t, Stream)
CU_DECLARE(MemFreeAsync, , char *, Stream)
} // namespace cu

TEST(the_kernel_copies_every_alignment_and_length_and_nothing_else, CUDA) {
  const Copier copier;
  const Lane lane(32 * MiB);
  for (bool up : {true, false}) {
    Model model(lane, allocate(32 * MiB), 32 * MiB);
    size_t at = 0;
    for (size_t size :
         {1, 2, 7, 8, 9, 15, 16, 17, 23, 24, 31, 32, 33, 39, 40, 47, 48, 49, 63, 500, 4095, 4096, 4113, 70001})
      for (size_t host = 0; host < 16; host++)
        for (size_t gpu = 0; gpu < 16; gpu++, at += (size + 48) / 16 * 16) model.add(up, at + host, at + gpu, size);
    const uint64_t before = copier.stats().gathered_bytes;
    OK(model.run(copier));
    CHECK(model.is_true() && copier.stats().gathered_bytes - before == model.bytes);
  }
}

TEST(a_random_batch_in_both_directions_arrives_by_every_route, CUDA) {
  std::mt19937 random(6);
  const size_t size = 24 * MiB;
  char *mixed = map_untouched(size);
  OK(pinned_register(mixed + MiB + 1, 9 * MiB, 0)), OK(pinned_register(mixed + 10 * MiB + 1, 9 * MiB, 0));
  for (uint32_t flags : {0u, uint32_t{PINNED_NO_KERNEL}}) {
    const Copier copier([&](auto &it) { it.flags = flags; });
    const Lane lanes[] = {Lane(size), Lane(size, nullptr, true), Lane(size, cu::per_thread, true)};
    for (const Lane &lane : lanes)
      for (char *host : {allocate(size), mixed}) {
        Model model(lane, host, size);
        for (size_t at = 0, bytes; at + (bytes = random() % (size_t{2} << random() % 21)) + 200 < size;
             at += bytes + random() % 2 * 50)
          model.add(random() % 4, at, at + 13, bytes);
        const uint64_t before = copier.bytes_copied();
        OK(model.run(copier));
        CHECK(model.is_true() && copier.bytes_copied() - before == model.bytes);
      }
    const pinned_copier_stats_t stats = copier.stats();
    CHECK(stats.direct_bytes && stats.staged_bytes > 100 * stats.pageable_bytes && stats.flags == flags);
    CHECK_EQ(stats.gathered_bytes > 0, flags == 0);
    if (is_simulated()) CHECK_EQ(stats.batched_bytes > 0, machine_is("sim"));
  }
}

TEST(a_batch_is_asynchronous_and_keeps_its_blocks_and_its_table, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = MiB; });
  Lane lane(16 * MiB);
  Pool pool;
  lane.hold_up();
  for (size_t round = 0; round < 2; round++) {
    std::vector<pinned_copy_t> copies;
    for (size_t i = 0; i < 10000; i++) {
      char *block = pool.acquire(256);
      fill(block, 200, round + i);
      copies.push_back({on_gpu(lane) + (round * 10000 + i) * 256, block, 200});
    }
    OK(pinned_copy_batch(copier, copies.data(), copies.size(), lane));
    for (pinned_copy_t &copy : copies) pool.release(const_cast<void *>(copy.src)), copy = {};
  }
  CHECK(lane.is_busy() && pool.stats().pending_bytes == 20000 * 256 && copier.stats().staging_in_use_bytes > 0);
  lane.finish();
  const Bytes got = read_gpu(lane, on_gpu(lane), 20000 * 256);
  for (size_t i = 0; i < 20000; i++) CHECK(holds(&got[i * 256], 200, i / 10000 + i % 10000));
  CHECK_EQ(pool.stats().pending_bytes + copier.stats().staging_in_use_bytes, 0);
}

TEST(a_batch_with_no_room_for_its_table_goes_by_the_driver, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = MiB; });
  Lane lane, hog;
  Model model(lane, allocate(MiB), MiB);
  model.scatter(100, KiB);
  take_all_staging(copier, hog);
  OK(model.run(copier));
  CHECK(model.is_true() && copier.stats().gathered_bytes == 0);
  hog.finish();
}

TEST(the_drivers_batch_call_rests_while_a_graph_holds_our_memory, MODERN) {
  const Copier copier([](auto &it) { it.flags = PINNED_NO_KERNEL; });
  const Lane lane, other;
  auto is_batched = [&] {
    char *host = allocate(MiB);
    Model model(lane, host, MiB);
    model.scatter(100, KiB);
    const uint64_t before = copier.stats().batched_bytes;
    OK(model.run(copier));
    CHECK(model.is_true());
    return OK(pinned_free(host)), copier.stats().batched_bytes > before;
  };
  if (!cu::symbol("cuMemcpyBatchAsync")) skip("the driver has no batch call");
  CHECK(is_batched());
  char *block = allocate(KiB);
  cu::Handle executable = capture(other, [&] { OK(pinned_upload(copier, on_gpu(other), block, KiB, other)); });
  CHECK(!is_batched());
  CU(GraphExecDestroy(executable));
  CHECK(eventually(is_batched));
}

TEST(one_copy_across_regions_does_without_the_batch_call, CUDA) {
  const Copier copier;
  const Lane lane(8 * MiB);
  char *host = map_untouched(8 * MiB);
  OK(pinned_register(host, 4 * MiB, 0)), OK(pinned_register(host + 4 * MiB, 4 * MiB, 0));
  fill(host, 8 * MiB, 3);
  OK(pinned_upload(copier, on_gpu(lane), host, 8 * MiB, lane));
  CHECK(lane.received(8 * MiB, 3) && copier.stats().direct_bytes == 8 * MiB);
}

TEST(neighbours_are_merged_within_a_region_only, SIMS) {
  const Copier copier([](auto &it) { it.flags = PINNED_NO_KERNEL; });
  const Lane lane(8 * MiB, nullptr, true);
  char *two = map_untouched(8 * MiB);
  OK(pinned_register(two, 4 * MiB, 0)), OK(pinned_register(two + 4 * MiB, 4 * MiB, 0));
  for (char *host : {allocate(8 * MiB), two, map_untouched(8 * MiB)}) {
    Model model(lane, host, 8 * MiB);
    for (size_t at = 0; at < 8 * MiB; at += 4 * KiB) model.add(true, at, at, 4 * KiB);
    const uint64_t before = sim::count("cuMemcpyHtoDAsync");
    OK(model.run(copier));
    // Pageable memory goes through staging in eight pieces.
    CHECK_EQ(sim::count("cuMemcpyHtoDAsync") - before, host == two ? 2 : driver_has_pinned(host) ? 1 : 8);
    CHECK(model.is_true());
  }
}

TEST(the_kernel_keeps_to_its_own_context, SIMS) {
  setenv("SIM_DEVICES", "2", 1);
  const Copier copier;
  const Lane first;
  CHECK(cu::use_gpu(1));
  const Lane second;
  Model model(second, allocate(MiB), MiB);
  model.scatter(100, KiB);
  for (cu::Stream stream : {first.stream, second.stream}) {
    OK(pinned_copy_batch(copier, model.copies.data(), model.copies.size(), stream));
    CU(StreamSynchronize(stream));
    CHECK(model.is_true() && copier.stats().gathered_bytes == 0);
  }
}

TEST(the_events_of_many_small_batches_stay_few, SIMS) {
  const Copier copier;
  const Lane lane;
  Model model(lane, allocate(MiB), MiB);
  model.scatter(10, 100);
  for (int i = 0; i < 1000; i++) OK(model.run(copier)), CU(StreamSynchronize(lane.stream));
  CHECK_LE(sim::count("events"), 200);
}

TEST(one_bad_copy_refuses_the_whole_batch, CUDA) {
  const Copier copier;
  const Lane lane;
  char *host = allocate(MiB), *gpu = on_gpu(lane), *freed = allocate(KiB);
  OK(pinned_free(freed));
  Model model(lane, host, MiB);
  model.scatter(50, KiB);
  for (pinned_copy_t bad : {pinned_copy_t{nullptr, host, 1},
                            {host, host + 9, 1},
                            {gpu, gpu + 9, 1},
                            {gpu + MiB - 1, host, 2},
                            {host, gpu + MiB - 1, 2},
                            {gpu, nullptr, 1},
                            {gpu, host, SIZE_MAX}}) {
    model.copies[33] = bad;
    REFUSED(model.run(copier), INVALID_ARGUMENT, "copies[33]");
  }
  model.copies[33] = {gpu, freed, 1};
  REFUSED(model.run(copier), UNKNOWN_POINTER, "copies[33]");
  REFUSED(pinned_copy_batch(copier, nullptr, 1, lane), INVALID_ARGUMENT, "copies is NULL");
  REFUSED(pinned_copy_batch(copier, model.copies.data(), UINT32_MAX, lane), UNKNOWN_POINTER, "copies[33]");
  OK(pinned_copy_batch(copier, nullptr, 0, lane));
  CHECK(copier.bytes_copied() == 0 && lane.received(MiB, 2));
}

TEST(a_captured_copy_outlives_its_copier_and_keeps_its_blocks, CUDA) {
  for (uint32_t flags : {0u, uint32_t{PINNED_NO_KERNEL}}) {
    std::optional<Copier> copier(std::in_place, [&](auto &it) { it.flags = flags; });
    const Lane lane(8 * MiB);
    char *host = allocate(8 * MiB), *back = allocate(KiB);
    Model model(lane, host, 8 * MiB);
    model.scatter(100, KiB), model.add(true, MiB, MiB, 2 * MiB), model.add(true, 4 * MiB, 4 * MiB, 2 * MiB);
    cu::Handle executable = capture(lane, [&] {
      OK(model.run(*copier));
      OK(pinned_download(*copier, back, on_gpu(lane) + 198 * KiB, KiB, lane));
    });
    CHECK(copier->stats().gathered_bytes == (flags ? 0 : 100 * KiB) && lane.received(8 * MiB, 2));
    copier.reset();
    OK(pinned_free(host)), OK(pinned_trim(0, nullptr));
    for (int replay = 0; replay < 3; replay++) {
      char *churn = allocate(3 * KiB);
      std::memset(churn, 0xFF, 3 * KiB), OK(pinned_free(churn));
      write_gpu(lane, pattern_of(8 * MiB, 2)), std::memset(back, 0, KiB);
      CU(GraphLaunch(executable, lane.stream));
      CHECK(model.is_true() && holds(back, KiB, 1));
    }
    CU(GraphExecDestroy(executable));
    OK(pinned_free(back));
    CHECK(eventually([] { return OK(pinned_trim(0, nullptr)), process_stats().held_bytes == 0; }));
  }
}

TEST(what_a_graph_cannot_replay_is_refused_and_the_capture_stays_empty, CUDA) {
  const Copier copier;
  const Lane lane, other(4 * MiB);
  Bytes pageable(4 * MiB);
  Model model(lane, allocate(MiB), MiB), beside(other, allocate(MiB), MiB);
  model.scatter(20, KiB), beside.scatter(20, KiB);
  model.copies.back().src = pageable.data();
  cu::Handle executable = capture(lane, [&] {
    REFUSED(model.run(copier), UNSUPPORTED, "is pageable");
    REFUSED(pinned_upload(copier, on_gpu(lane), pageable.data(), 1, lane), UNSUPPORTED, "is pageable");
    REFUSED(pinned_download(copier, pageable.data(), on_gpu(lane), MiB, lane), UNSUPPORTED, "is pageable");
    REFUSED(pinned_upload_file(copier, on_gpu(lane), fileno(std::fopen("/proc/self/exe", "r")), 0, 9, lane),
            UNSUPPORTED, "file");
    // Nothing on another stream disturbs the capture.
    const Copier second;
    OK(beside.run(second));
    for (size_t size : {KiB, 4 * MiB}) {
      OK(pinned_download(second, pageable.data(), on_gpu(other), size, other));
      OK(pinned_upload(second, on_gpu(other), pageable.data(), size, other));
    }
  });
  CU(GraphLaunch(executable, lane.stream));
  CHECK(lane.received(MiB, 2) && beside.is_true());
}

TEST(a_graph_copies_through_memory_that_it_allocates_itself, GPU) {
  const Copier copier;
  const Lane lane;
  char *source = allocate(2 * KiB), *back = allocate(2 * KiB), *gpu = nullptr;
  fill(source, 2 * KiB, 1);
  cu::Handle executable = capture(lane, [&] {
    CU(MemAllocAsync(&gpu, 2 * KiB, lane.stream));
    std::vector<pinned_copy_t> copies;
    for (size_t end = 2 * KiB; end > 0; end -= 128) copies.push_back({gpu + end - 128, source + end - 128, 128});
    OK(pinned_copy_batch(copier, copies.data(), copies.size(), lane));
    OK(pinned_download(copier, back, gpu, 2 * KiB, lane));
    CU(MemFreeAsync(gpu, lane.stream));
  });
  CU(GraphLaunch(executable, lane.stream));
  CU(StreamSynchronize(lane.stream));
  CHECK(holds(back, 2 * KiB, 1));
}
