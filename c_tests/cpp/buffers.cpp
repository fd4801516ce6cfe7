// pinned::buffer and pinned::slice.
#include "expect.hpp"

#include <numeric>

template <class T>
constexpr bool is_move_only = std::is_nothrow_move_constructible_v<T> && std::is_nothrow_move_assignable_v<T> &&
                              !std::is_copy_constructible_v<T> && !std::is_copy_assignable_v<T>;
static_assert(is_move_only<pinned::buffer<int>> && is_move_only<pinned::device_buffer<int>> &&
              is_move_only<pinned::registration> && is_move_only<pinned::pool> && is_move_only<pinned::copier>);
static_assert(!std::is_constructible_v<pinned::pool_ref, pinned::pool>, "it would dangle");
static_assert(!std::is_constructible_v<pinned::slice<int>, pinned::slice<const int>>);

TEST(a_buffer_is_a_pinned_array_that_goes_with_its_scope, ANY) {
  {
    pinned::buffer<uint32_t> numbers(1000);
    CHECK(numbers.size() == 1000 && numbers.size_bytes() == 4000 && !numbers.empty());
    CHECK_EQ(pinned::query(&numbers[999]).size, 4000);
    CHECK_EQ(driver_has_pinned(numbers.data()), has_cuda());
    std::iota(numbers.begin(), numbers.end(), 1);
    CHECK_EQ(std::accumulate(std::as_const(numbers).begin(), std::as_const(numbers).end(), 0), 500500);
    CHECK_EQ(pinned::stats().requested_bytes, 4000);
  }
  CHECK(pinned::trim() > 0);
  check_nothing_is_held();
}

TEST(a_buffer_of_no_elements_holds_nothing_and_takes_every_call, ANY) {
  const pinned::pool pool;
  pinned::buffer<int> all[] = {{}, pinned::buffer<int>(0), {pool, 0}, pinned::buffer<int>::adopt(nullptr, 0)};
  for (pinned::buffer<int> &none : all) {
    CHECK(none.empty() && !none.data() && none.begin() == none.end());
    none.record_use(nullptr);
    CHECK(none.wait());
    none.free_after(nullptr), none.free_sync(), none.free();
  }
  check_nothing_is_held();
}

TEST(a_count_whose_bytes_overflow_is_refused, ANY) {
  const pinned::pool pool;
  constexpr size_t wraps_to_one = SIZE_MAX / 8 + 2;
  THROWS(TOO_LARGE, "of 8 bytes overflow", pinned::buffer<double>(wraps_to_one));
  THROWS(TOO_LARGE, "overflow", pinned::buffer<double>(wraps_to_one, pinned_alloc_options_t{}));
  THROWS(TOO_LARGE, "overflow", pinned::buffer<double>(pool, wraps_to_one));
  THROWS(TOO_LARGE, "overflow", pinned::buffer<double>(pool, wraps_to_one, {}));
  THROWS(TOO_LARGE, "overflow", pinned::device_buffer<double>(0, wraps_to_one));
  THROWS(TOO_LARGE, "overflow", pinned::allocator<double>().allocate(wraps_to_one));
  check_nothing_is_held();
}

TEST(a_buffer_has_the_larger_of_its_types_alignment_and_the_one_asked_for, ANY) {
  const pinned::pool pool;
  pinned_alloc_options_t small{};
  pinned_acquire_options_t large{};
  small.alignment = 512, large.alignment = MiB;
  std::vector<pinned::buffer<char>> spacers;
  // All are kept, or one that was aligned by luck would be served again and again.
  std::vector<pinned::buffer<Wide>> made;
  const auto make = [&](size_t alignment, const auto &...arguments) {
    for (int round = 0; round < 4; round++) {
      spacers.emplace_back(68 * KiB), spacers.emplace_back(pool, 68 * KiB);
      CHECK(is_aligned(made.emplace_back(arguments...).data(), alignment));
    }
  };
  make(alignof(Wide), 1), make(alignof(Wide), 1, small);
  make(alignof(Wide), pool, 1), make(alignof(Wide), pool, 1, pinned_acquire_options_t{}), make(MiB, pool, 1, large);
  small.alignment = 48;
  THROWS(INVALID_ARGUMENT, "alignment is 48", pinned::buffer<Wide>(1, small));
}

TEST(a_buffer_follows_its_options, ANY) {
  const pinned::pool pool(limited_to(2 * MiB));
  fill(pinned::buffer<char>(pool, 2 * MiB).data(), 2 * MiB, 1);
  pinned_acquire_options_t options = PINNED_INIT(pinned_acquire_options_t);
  options.flags = PINNED_ZERO, options.timeout_us = 1000;
  const pinned::buffer<char> zeroed(pool, 2 * MiB, options);
  CHECK_EQ(std::count(zeroed.begin(), zeroed.end(), 0), 2 * MiB);
  THROWS(TIMEOUT, "", pinned::buffer<char>(pool, 1, options));

  pinned_alloc_options_t pageable{};
  pageable.backing = PINNED_BACKING_PAGEABLE;
  CHECK_EQ(pinned::query(pinned::buffer<char>(1, pageable).data()).backing, PINNED_BACKING_PAGEABLE);
}

TEST(moving_a_buffer_empties_it_and_frees_what_it_replaces, ANY) {
  pinned::buffer<char> first(100), second(200);
  const char *block = first.data();
  second = std::move(first);
  CHECK(!first.data() && first.empty() && second.data() == block && second.size() == 100);
  pinned::buffer<char> &same = second;
  second = std::move(same);
  const pinned::buffer<char> third(std::move(second));
  CHECK(second.empty() && third.data() == block);
  CHECK_EQ(pinned::stats().requested_bytes, 100);
}

TEST(a_buffer_outlives_its_pool, ANY) {
  pinned::pool pool;
  pinned::buffer<char> survivor(pool, MiB);
  pool.destroy();
  round_trip(survivor.data(), MiB);
  THROWS(INVALID_ARGUMENT, "pool is NULL", pinned::buffer<char>(pool, 1));
  survivor.free();
  pinned::trim();
  check_nothing_is_held();
}

TEST(a_buffer_adopts_only_a_whole_block_that_fits, ANY) {
  using Ints = pinned::buffer<int32_t>;
  char *block = allocate(1002), foreign = 0;
  THROWS(INVALID_ARGUMENT, "251 elements of 4 bytes do not fit in the 1002", Ints::adopt(block, 251));
  THROWS(INVALID_ARGUMENT, "do not fit", Ints::adopt(block, SIZE_MAX / 4 + 2));
  THROWS(INVALID_ARGUMENT, "do not fit", Ints::adopt(nullptr, 1));
  THROWS(INNER_POINTER, "adopt its start", Ints::adopt(block + 4, 1));
  THROWS(UNKNOWN_POINTER, "", Ints::adopt(&foreign, 0));
  CHECK(Ints::adopt(block, 250).detach() == static_cast<void *>(block));
  CHECK_EQ(Ints::adopt(block, 250).size(), 250);
  CHECK_EQ(pinned::stats().in_use_blocks, 0);

  do block = allocate(68 * KiB);
  while (is_aligned(block, alignof(Wide)));
  THROWS(INVALID_ARGUMENT, "not aligned to the 65536", pinned::buffer<Wide>::adopt(block, 1));
}

TEST(the_gpu_gets_a_buffer_that_was_dropped_after_a_recorded_use, CUDA) {
  check_the_gpu_gets_a_dropped_block([](const pinned::pool &pool, Lane &lane) {
    pinned::buffer<char> bytes(pool, 2 * MiB);
    send(lane, bytes.data());
    bytes.record_use(lane);
  });
}

TEST(the_gpu_gets_a_buffer_that_was_freed_after_its_stream, CUDA) {
  check_the_gpu_gets_a_dropped_block([](const pinned::pool &pool, Lane &lane) {
    pinned::buffer<char> bytes(pool, 2 * MiB);
    send(lane, bytes.data());
    bytes.free_after(lane);
    CHECK(bytes.empty());
  });
}

TEST(the_gpu_gets_buffers_that_were_freed_together, CUDA) {
  check_the_gpu_gets_a_dropped_block([](const pinned::pool &pool, Lane &lane) {
    pinned::buffer<char> bytes(pool, 2 * MiB);
    send(lane, bytes.data());
    void *const blocks[] = {pinned::buffer<int>(8).detach(), bytes.detach()};
    pinned::free_many_after(blocks, 2, lane);
  });
}

TEST(a_buffer_waits_for_recorded_uses_and_free_sync_for_all, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane(2 * MiB);
  pinned::buffer<char> bytes(2 * MiB);
  for (bool recorded : {true, false}) {
    lane.hold_up();
    send(lane, bytes.data());
    if (recorded) bytes.record_use(lane);
    for (auto timeout : {-1ms, 0ms, 2ms}) CHECK_EQ(bytes.wait(timeout), !recorded);
    const ResumeSoon resume(lane);
    recorded ? CHECK(bytes.wait()) : bytes.free_sync();
    CHECK(resume.happened() && lane.received(2 * MiB, 1));
  }
  CHECK_EQ(pinned::stats().in_use_blocks, 0);
}

TEST(a_failed_free_consumes_the_buffer_and_carries_the_drivers_code, SIMS) {
  CHECK(cu::use_gpu());
  Lane lane;
  pinned::buffer<char> bytes(MiB);
  pinned::error outcome;
  lane.hold_up();
  sim::fail("cuEventRecord", cu::unknown);
  bytes.free_after(lane, &outcome);
  HOLDS(outcome, CUDA, "cuEventRecord");
  CHECK(outcome.cuda_error() == cu::unknown && bytes.empty());
  CHECK_EQ(pinned::stats().quarantined_bytes, MiB);
  lane.finish();
}

TEST(slices_share_a_block_until_the_last_goes_on_any_thread, ANY) {
  pinned::buffer<int> numbers(800);
  std::iota(numbers.begin(), numbers.end(), 0);
  pinned::slice whole(std::move(numbers));
  std::vector<pinned::slice<const int>> parts;
  for (size_t part = 0; part < 8; part++) parts.push_back(whole.subslice(part * 100, 100));
  whole[715] = -1;
  const pinned::slice<const int> inner = parts[7].subslice(10, 20);
  whole = {};
  on_threads(8, [&](int part) {
    const pinned::slice<const int> mine = std::move(parts[part]);
    CHECK(parts[part].empty() && !parts[part].data());
    for (size_t at = 0; at < 10000; at++) CHECK_EQ(mine.subslice(at % 10, 1)[0], part * 100 + at % 10);
  });
  CHECK(numbers.empty() && inner[0] == 710 && inner[5] == -1 && inner.size_bytes() == 80);
  CHECK_EQ(pinned::stats().in_use_blocks, 1);
}

TEST(a_slice_refuses_a_range_past_its_own_end, ANY) {
  const auto part = pinned::slice(pinned::buffer<int>(100)).subslice(10, 20);
  THROWS(INVALID_ARGUMENT, "11 elements from offset 10 pass the end of a slice of 20", part.subslice(10, 11));
  THROWS(INVALID_ARGUMENT, "pass the end", part.subslice(21, 0));
  THROWS(INVALID_ARGUMENT, "pass the end", part.subslice(2, SIZE_MAX));
  THROWS(INVALID_ARGUMENT, "pass the end", pinned::slice<int>().subslice(0, 1));
  CHECK(part.subslice(20, 0).begin() == part.end());
}

TEST(the_gpu_gets_a_block_whose_last_slice_was_dropped, CUDA) {
  check_the_gpu_gets_a_dropped_block([](const pinned::pool &pool, Lane &lane) {
    const pinned::slice whole(pinned::buffer<char>(pool, 2 * MiB));
    send(lane, whole.data());
    whole.subslice(2 * MiB, 0).record_use(lane);
    CHECK(!whole.wait(0us));
  });
}
