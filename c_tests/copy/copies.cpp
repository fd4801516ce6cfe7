// pinned_upload and pinned_download.
#include "support/copier.hpp"

namespace {

// Copies `size` bytes up and down at odd offsets. They arrive, and their neighbours stay as they were.
void check_both_ways(const Copier &copier, const Lane &lane, char *host, size_t size, size_t device_offset) {
  in_case(std::to_string(size) + " bytes");
  static std::atomic<uint64_t> seeds = 0;
  const uint64_t seed = seeds += 2, before = copier.bytes_copied();
  Bytes expected = pattern_of(device_offset + size + 64, seed);
  write_gpu(lane, expected);
  fill(host, size, seed + 1), fill(&expected[device_offset], size, seed + 1);
  OK(pinned_upload(copier, on_gpu(lane) + device_offset, host, size, lane));
  CHECK(read_gpu(lane, on_gpu(lane), expected.size()) == expected);
  std::memset(host - 1, 9, size + 2);
  OK(pinned_download(copier, host, on_gpu(lane) + device_offset, size, lane));
  CU(StreamSynchronize(lane.stream));
  CHECK(holds(host, size, seed + 1) && host[-1] == 9 && host[size] == 9);
  CHECK_LE(before + 2 * size, copier.bytes_copied());
}

} // namespace

TEST(any_size_and_alignment_of_pageable_memory_is_copied, CUDA) {
  std::mt19937 random(3);
  Bytes memory(40 * MiB);
  for (uint32_t flags : {0u, uint32_t{PINNED_CACHED_STORES}, uint32_t{PINNED_STREAMING_STORES}}) {
    const Copier copier(
        [&](auto &it) { it.flags = flags, it.staging_bytes = flags ? MiB + 5 : 0, it.threads = flags ? 3 : 1; });
    const Lane lane(40 * MiB);
    for (size_t size = 1; size < 39 * MiB; size = size * 3 + random() % 7)
      check_both_ways(copier, lane, &memory[1 + random() % 70], size, random() % 70);
    const pinned_copier_stats_t stats = copier.stats();
    CHECK(stats.staged_bytes > 10 * stats.pageable_bytes && stats.direct_bytes + stats.staging_in_use_bytes == 0);
  }
}

TEST(large_copies_are_right_while_the_copier_tries_both_kinds_of_stores, MODERN) {
  const Copier copier;
  const Lane lane(66 * MiB);
  Bytes memory(66 * MiB);
  for (size_t round = 0; round < 3; round++) check_both_ways(copier, lane, &memory[3], 65 * MiB + round, round);
}

TEST(every_backing_is_copied_and_pinned_memory_goes_directly, CUDA) {
  const Copier copier;
  const Lane lane(8 * MiB);
  for (uint32_t backing : backings()) {
    Pool pool([&](auto &it) { set_backing(it, backing); });
    char *block = pool.acquire(7 * MiB);
    const uint64_t before = copier.stats().direct_bytes;
    check_both_ways(copier, lane, block + 3, 7 * MiB - 5, 1);
    CHECK_EQ(copier.stats().direct_bytes - before, driver_has_pinned(block) ? 2 * (7 * MiB - 5) : 0);
    pool.release(block);
  }
}

TEST(a_range_that_is_partly_pinned_or_spans_chunks_is_split, CUDA) {
  const Copier copier;
  const Lane lane(101 * MiB);
  char *chunked = allocate_with(100 * MiB, [](auto &it) { it.block_size = MiB + 1; });
  CHECK_EQ(chunk_ends(chunked).size(), 2);
  check_both_ways(copier, lane, chunked + 1, 100 * MiB - 2, 0);
  CHECK_EQ(copier.stats().staged_bytes + copier.stats().pageable_bytes, 0);

  char *mixed = map_untouched(8 * MiB);
  OK(pinned_register(mixed + 1000, 77, 0)), OK(pinned_register(mixed + 1077, MiB, 0));
  CU(MemHostRegister(mixed + 3 * MiB + 5, 2 * MiB, 1));
  for (size_t start : {size_t{1}, size_t{1030}, 2 * MiB, 4 * MiB})
    for (size_t end : {4 * MiB + 1, 7 * MiB}) check_both_ways(copier, lane, mixed + start, end - start, 0);
  const pinned_copier_stats_t before = copier.stats();
  check_both_ways(copier, lane, mixed + 1, 7 * MiB, 0);
  const pinned_copier_stats_t after = copier.stats();
  CHECK_EQ(after.direct_bytes + after.batched_bytes - before.direct_bytes - before.batched_bytes, 2 * (3 * MiB + 77));
}

TEST(a_pageable_source_is_consumed_and_a_pinned_one_is_read_in_order, CUDA) {
  const Copier copier;
  Lane lane(32 * MiB);
  for (size_t size : {size_t{100}, 300 * KiB, 20 * MiB}) {
    Bytes source = pattern_of(size, 1);
    char *relay = allocate(size);
    lane.hold_up();
    OK(pinned_upload(copier, on_gpu(lane), source.data(), size, lane));
    fill(source.data(), size, 2);
    OK(pinned_download(copier, relay, on_gpu(lane), size, lane));
    OK(pinned_upload(copier, on_gpu(lane) + 10 * MiB, relay, size, lane));
    CHECK(lane.is_busy());
    const ResumeSoon resume(lane);
    OK(pinned_download(copier, source.data(), on_gpu(lane) + 10 * MiB, size, lane));
    CHECK(resume.happened() && holds(source.data(), size, 1));
  }
}

TEST(pageable_memory_is_safe_where_the_driver_copies_it_later, SIM) {
  setenv("SIM_HOST_PAGE_TABLES", "1", 1);
  const Copier copier([](auto &it) { it.staging_bytes = MiB; });
  Lane lane, hog;
  for (bool staging_is_taken : {false, true}) {
    Bytes source = pattern_of(128 * KiB, 1);
    if (staging_is_taken) take_all_staging(copier, hog);
    lane.hold_up();
    const ResumeSoon resume(lane);
    OK(pinned_upload(copier, on_gpu(lane), source.data(), 100, lane));
    fill(source.data(), 100, 2);
    OK(pinned_download(copier, source.data(), on_gpu(lane), 100, lane));
    CHECK(holds(source.data(), 100, 1));
    CHECK_EQ(copier.stats().pageable_bytes, staging_is_taken ? 200 : 0);
  }
  hog.finish();
}

TEST(our_memory_is_in_use_for_as_long_as_its_copy, CUDA) {
  const Copier copier;
  Lane lane;
  Pool pool([](auto &it) { it.block_size = 1000, it.initial_blocks = it.max_blocks = 2; });
  char *one = pool.acquire(1000), *other = pool.acquire(1000), *theirs = map_untouched(MiB);
  OK(pinned_register(theirs, MiB, 0));
  lane.hold_up();
  OK(pinned_upload(copier, on_gpu(lane), std::min(one, other) + 10, 2000, lane));
  OK(pinned_download(copier, theirs + 10, on_gpu(lane), 10, lane));
  REFUSED(pinned_wait(theirs, 0), TIMEOUT, "still uses");
  pool.release(one), pool.release(other);
  CHECK_EQ(pool.stats().pending_bytes, 2048);
  REFUSED(pinned_upload(copier, on_gpu(lane), one, 10, lane), UNKNOWN_POINTER, "may have been released");
  lane.finish();
  CHECK_EQ(pool.stats().pending_bytes, 0);
}

TEST(a_stuck_stream_holds_up_no_other_copy, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = 2 * MiB; });
  Lane stuck, lane(8 * MiB);
  Bytes memory(6 * MiB);
  take_all_staging(copier, stuck);
  for (size_t size : {100 * KiB, 5 * MiB}) check_both_ways(copier, lane, &memory[1], size, 0);
  CHECK(copier.stats().waits == 3 && stuck.is_busy());
  stuck.finish();
  CHECK_EQ(copier.stats().staging_in_use_bytes, 0);
}

TEST(threads_share_a_copier, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = 8 * MiB; });
  std::vector<Lane> lanes;
  while (lanes.size() < 6) lanes.emplace_back(7 * MiB);
  on_threads(6, [&](int thread) {
    CHECK(cu::use_gpu());
    if (thread < 2) lanes[thread].stream = thread ? cu::per_thread : nullptr;
    std::mt19937 random(thread);
    Bytes memory(7 * MiB);
    for (int i = 0; i < 25; i++)
      check_both_ways(copier, lanes[thread], &memory[1], 1 + random() % (6 * MiB >> i % 8), i);
  });
  CHECK_EQ(copier.stats().staging_in_use_bytes, 0);
}

TEST(a_copy_needs_no_current_context_and_leaves_the_callers, CUDA) {
  const Copier copier;
  const Lane lane(2 * MiB);
  cu::Handle own = nullptr, now = nullptr;
  CU(CtxSetCurrent(nullptr)), CU(CtxCreate(&own, 0, 0));
  const Lane foreign(2 * MiB);
  const Bytes source = pattern_of(2 * MiB, 1);
  for (cu::Handle current : {own, cu::Handle{}})
    for (const Lane *target : {&lane, &foreign}) {
      CU(CtxSetCurrent(current));
      Bytes back(2 * MiB);
      // The first byte takes the short way, and the rest is staged.
      for (auto [at, size] : {std::pair<size_t, size_t>{0, 1}, {1, 2 * MiB - 1}}) {
        OK(pinned_upload(copier, on_gpu(*target) + at, &source[at], size, *target));
        OK(pinned_download(copier, &back[at], on_gpu(*target) + at, size, *target));
      }
      CU(CtxGetCurrent(&now));
      CHECK(now == current && back == source);
    }
  REFUSED(pinned_upload(copier, on_gpu(lane), source.data(), 1, nullptr), CUDA, "needs a current context");
}

TEST(a_pinned_part_that_was_not_seen_is_copied_even_without_staging, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = MiB; });
  Lane lane(4 * MiB), hog;
  char *memory = map_untouched(4 * MiB);
  CU(MemHostRegister(memory + 120 * KiB, 16 * KiB, 1));
  take_all_staging(copier, hog);
  check_both_ways(copier, lane, memory + 1, 2 * MiB, 0);
  hog.finish();
}
