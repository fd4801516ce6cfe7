// pinned_copy_2d.
#include "support/mirror.hpp"

#include <sys/mman.h>

namespace {

// Where the rows lie at one end of a copy.
struct End {
  char *start;
  size_t pitch;
};

pinned_status_t copy_rows(const Copier &copier, const Lane &lane, End to, End from, size_t width, size_t height) {
  return pinned_copy_2d(copier, to.start, to.pitch, from.start, from.pitch, width, height, lane);
}

// Notes in the record of `to` what a copy of these rows does.
void expect_rows(Mirror &to, End to_end, const Mirror &from, End from_end, size_t width, size_t height) {
  for (size_t row = 0; row < height; row++)
    std::memcpy(&to.expected[to_end.start - to.base + row * to_end.pitch],
                &from.expected[from_end.start - from.base + row * from_end.pitch], width);
}

void check_random_rows(const Copier &copier, const Lane &lane, Mirror &to, Mirror &from, std::mt19937 &random) {
  const size_t size = to.expected.size(), width = random_size(random, size / 2);
  auto random_pitch = [&] { return width + (random() % 4 ? random_size(random, 2 * width + 64) : 0); };
  const size_t to_pitch = random_pitch(), from_pitch = random_pitch();
  const size_t most = std::min((size - width) / std::max(to_pitch, from_pitch) + 1, 3 * KiB);
  const size_t height = random() % 2 ? most : random_size(random, most);
  auto place = [&](const Mirror &memory, size_t pitch) {
    return End{memory.base + random() % (size - (height - 1) * pitch - width + 1), pitch};
  };
  const End to_end = place(to, to_pitch), from_end = place(from, from_pitch);
  in_case(std::to_string(height) + " rows of " + std::to_string(width) + " bytes, from pitch " +
          std::to_string(from_pitch) + " to " + std::to_string(to_pitch));
  expect_rows(to, to_end, from, from_end, width, height);
  const uint64_t before = copier.bytes_copied();
  OK(copy_rows(copier, lane, to_end, from_end, width, height));
  CHECK(to.is_true() && from.is_true());
  CHECK_EQ(copier.bytes_copied() - before, width * height);
}

// Sends rows to the GPU and back. It touches only the rows, so the bytes between them need not be mapped.
void check_rows_both_ways(const Copier &copier, const Lane &lane, End host, End gpu, size_t width, size_t height) {
  static uint64_t seed = 0;
  seed += height;
  for (size_t row = 0; row < height; row++) fill(host.start + row * host.pitch, width, seed + row);
  OK(copy_rows(copier, lane, gpu, host, width, height));
  for (size_t row = 0; row < height; row++)
    CHECK(read_gpu(lane, gpu.start + row * gpu.pitch, width) == pattern_of(width, seed + row));
  for (size_t row = 0; row < height; row++) std::memset(host.start + row * host.pitch, 0, width);
  OK(copy_rows(copier, lane, host, gpu, width, height));
  CU(StreamSynchronize(lane.stream));
  for (size_t row = 0; row < height; row++) CHECK(holds(host.start + row * host.pitch, width, seed + row));
}

// Maps `height` rows of whole pages, with nothing accessible between them.
char *map_rows_only(size_t width, size_t pitch, size_t height) {
  void *reserved = mmap(nullptr, height * pitch, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  CHECK(reserved != MAP_FAILED);
  char *start = static_cast<char *>(reserved);
  for (size_t row = 0; row < height; row++) CHECK(mprotect(start + row * pitch, width, PROT_READ | PROT_WRITE) == 0);
  return start;
}

} // namespace

TEST(random_rows_of_any_memory_are_copied_and_nothing_between_them, CUDA) {
  CHECK(cu::use_gpu());
  const size_t size = 3 * MiB;
  const Lane lane;
  Mirror gpu(lane, Memory::gpu, size);
  Mirror hosts[] = {{lane, Memory::pinned, size}, {lane, Memory::pageable, size}, {lane, Memory::mixed, size}};
  std::mt19937 random(15);
  with_each_copier([&](const Copier &copier) {
    for (Mirror &host : hosts) {
      host.refill(random()), gpu.refill(random());
      for (int round = 0; round < 5; round++)
        check_random_rows(copier, lane, gpu, host, random), check_random_rows(copier, lane, host, gpu, random);
    }
  });
}

TEST(rows_of_managed_memory_can_be_either_end, CUDA) {
  const Copier copier;
  const Lane lane;
  Mirror managed(lane, Memory::managed, MiB);
  std::mt19937 random(16);
  for (Memory kind : {Memory::gpu, Memory::pinned, Memory::pageable}) {
    Mirror other(lane, kind, MiB);
    for (int round = 0; round < 8; round++)
      check_random_rows(copier, lane, managed, other, random), check_random_rows(copier, lane, other, managed, random);
  }
}

TEST(pinned_rows_cost_as_much_for_two_thousand_as_for_twenty, SIMS) {
  const Copier copier;
  const Lane lane(2 * MiB);
  char *host = allocate(2 * MiB);
  auto calls_for = [&](size_t height) {
    const uint64_t before = sim::count("cu"), copies = sim::count("cuMemcpy");
    OK(copy_rows(copier, lane, {on_gpu(lane), 700}, {host, 1000}, 512, height));
    CHECK_EQ(sim::count("cuMemcpy") - copies, 1);
    const uint64_t calls = sim::count("cu") - before;
    return OK(pinned_wait(host, PINNED_WAIT_FOREVER)), calls;
  };
  calls_for(20);
  const uint64_t few = calls_for(20);
  CHECK_LE(calls_for(2000), few);
  CHECK_EQ(copier.stats().direct_bytes, 2040 * 512);
}

TEST(pageable_rows_are_packed_into_few_driver_calls, CUDA) {
  const Copier copier;
  const Lane lane;
  const size_t size = 6 * MiB;
  Mirror host(lane, Memory::pageable, size), gpu(lane, Memory::gpu, size);
  for (size_t width : {size_t{512}, 8 * KiB})
    for (size_t gpu_pitch : {width, width + 24})
      for (bool up : {true, false}) {
        in_case(std::to_string(width) + " bytes at a pitch of " + std::to_string(gpu_pitch));
        const size_t height = 4 * MiB / width;
        Mirror &to = up ? gpu : host, &from = up ? host : gpu;
        End to_end{gpu.base, gpu_pitch}, from_end{host.base + 1, width + 100};
        if (!up) std::swap(to_end, from_end);
        to.refill(width + gpu_pitch + up), expect_rows(to, to_end, from, from_end, width, height);
        const uint64_t staged = copier.stats().staged_bytes, calls = copy_calls();
        OK(copy_rows(copier, lane, to_end, from_end, width, height));
        CHECK_LE(copy_calls() - calls, 32);
        CHECK(to.is_true() && copier.stats().staged_bytes - staged == 4 * MiB);
      }
}

TEST(pageable_rows_are_consumed_and_filled_before_the_call_returns, CUDA) {
  const Copier copier;
  Lane lane;
  for (size_t height : {2, 500}) {
    Bytes source = pattern_of(height * KiB, height), back = source;
    const Bytes original = source;
    for (size_t row = 0; row < height; row++) std::memset(&back[row * KiB], 0, 600);
    lane.hold_up();
    const ResumeSoon resume(lane);
    OK(copy_rows(copier, lane, {on_gpu(lane), 700}, {source.data(), KiB}, 600, height));
    std::memset(source.data(), 0, source.size());
    OK(copy_rows(copier, lane, {back.data(), KiB}, {on_gpu(lane), 700}, 600, height));
    CHECK(resume.happened() && back == original);
  }
}

TEST(pinned_rows_never_wait_and_are_a_use_of_all_the_memory_of_ours, CUDA) {
  const Copier copier;
  Lane lane;
  const Pool pool([](auto &it) { it.block_size = KiB, it.initial_blocks = it.max_blocks = 8; });
  std::vector<char *> blocks;
  while (blocks.size() < 8) blocks.push_back(pool.acquire(KiB));
  std::sort(blocks.begin(), blocks.end());
  CHECK_EQ(blocks[7] - blocks[0], 7 * KiB);
  for (size_t row = 0; row < 8; row++) fill(blocks[row] + 8, 100, row);
  char *theirs = map_untouched(MiB), *buffer = device_alloc(KiB);
  OK(pinned_register(theirs, 64 * KiB, 0)), OK(pinned_register(theirs + 64 * KiB, 64 * KiB, 0));
  lane.hold_up();
  OK(copy_rows(copier, lane, {buffer, 128}, {blocks[0] + 8, KiB}, 100, 8));
  OK(copy_rows(copier, lane, {theirs, 16 * KiB}, {buffer, 128}, 100, 8));
  for (char *block : blocks) pool.release(block);
  OK(pinned_device_free(buffer));
  CHECK(lane.is_busy() && pool.stats().pending_bytes == 8 * KiB && device_stats().pending_bytes == KiB);
  for (char *registration : {theirs, theirs + 64 * KiB}) REFUSED(pinned_wait(registration, 0), TIMEOUT, "still uses");
  lane.finish();
  for (size_t row = 0; row < 8; row++) CHECK(holds(theirs + row * 16 * KiB, 100, row));
  CHECK_EQ(pool.stats().pending_bytes + device_stats().pending_bytes, 0);
}

TEST(rows_may_cross_from_one_chunk_into_the_next, CUDA) {
  const Copier copier;
  const Lane lane;
  char *chunked = allocate_with(66 * MiB, [](auto &it) { it.block_size = MiB + 1; });
  const std::vector<size_t> ends = chunk_ends(chunked);
  CHECK_EQ(ends.size(), 2);
  // The chunk ends inside a row, at a row's end, between two rows, at a row's start, and in the first and last rows.
  for (size_t before : {10'001, 10'600, 10'800, 10'000, 1, 19'599}) {
    in_case("rows that start " + std::to_string(before) + " bytes before the chunk's end");
    check_rows_both_ways(copier, lane, {chunked + ends[0] - before, 1000}, {on_gpu(lane) + 1, 601}, 600, 20);
  }
  CHECK_EQ(copier.stats().staged_bytes + copier.stats().pageable_bytes, 0);
}

TEST(the_bytes_between_rows_need_not_be_mapped, CUDA) {
  const Copier copier;
  const Lane lane(4 * MiB);
  const size_t width = 64 * KiB, pitch = 2 * width;
  for (bool is_pinned : {false, true})
    for (size_t height : {2, 40}) {
      char *host = map_rows_only(width, pitch, height);
      for (size_t row = 0; row < height && is_pinned; row++) OK(pinned_register(host + row * pitch, width, 0));
      check_rows_both_ways(copier, lane, {host, pitch}, {on_gpu(lane), width + 1}, width, height);
      for (size_t row = 0; row < height; row++) munmap(host + row * pitch + width, pitch - width);
      check_rows_both_ways(copier, lane, {host, pitch}, {on_gpu(lane), width + 1}, width, height);
    }
}

TEST(a_pitch_may_exceed_the_drivers_limit_of_two_gibibytes, CUDA) {
  const Copier copier;
  const size_t width = 192 * KiB, pitch = 2 * GiB + 64 * KiB;
  const Lane lane(pitch + width);
  char *far = map_rows_only(width, pitch, 2);
  for (char *near : {allocate(MiB), map_untouched(MiB)})
    for (size_t bytes : {size_t{100}, width})
      check_rows_both_ways(copier, lane, {near, width + 1}, {on_gpu(lane), pitch}, bytes, 2);
  for (bool is_pinned : {false, true}) {
    if (is_pinned) OK(pinned_register(far, width, 0)), OK(pinned_register(far + pitch, width, 0));
    for (size_t bytes : {size_t{100}, width})
      check_rows_both_ways(copier, lane, {far, pitch}, {on_gpu(lane), width + 1}, bytes, 2);
  }
}

TEST(the_last_row_needs_only_its_width_and_a_single_row_no_pitch, CUDA) {
  const Copier copier;
  const Lane lane;
  const size_t span = 9 * 1000 + 600;
  char *pageable = map_untouched(2 * MiB);
  munmap(pageable + MiB, MiB);
  for (char *host : {allocate(MiB), pageable}) {
    check_rows_both_ways(copier, lane, {host + MiB - span, 1000}, {on_gpu(lane) + MiB - span, 1000}, 600, 10);
    for (size_t pitch : {size_t{0}, SIZE_MAX})
      check_rows_both_ways(copier, lane, {host, pitch}, {on_gpu(lane), pitch}, 600, 1);
  }
}

TEST(bad_rows_are_refused_before_any_is_copied, CUDA) {
  const Copier copier;
  const Lane lane;
  const Pool pool;
  const Mirror block(lane, pool.acquire(MiB), MiB, false, 1), device(lane, on_gpu(lane), MiB, true, 2);
  char *holed = map_untouched(MiB), *read_only = map_untouched(MiB), *other = allocate(KiB), *freed = allocate(KiB);
  OK(pinned_register(read_only, MiB, PINNED_READ_ONLY)), OK(pinned_free(freed));
  munmap(holed + 512 * KiB, 64 * KiB);
  const End host{block.base, 1000}, gpu{device.base, 1000};
  auto copy = [&](End to, End from, size_t height = 10) { return copy_rows(copier, lane, to, from, 600, height); };
  REFUSED(pinned_copy_2d(nullptr, gpu.start, 1, host.start, 1, 1, 1, lane), INVALID_ARGUMENT, "copier is NULL");
  REFUSED(copy({nullptr, 1000}, host), INVALID_ARGUMENT, "NULL");
  REFUSED(copy(gpu, {nullptr, 1000}), INVALID_ARGUMENT, "NULL");
  REFUSED(copy({gpu.start, 599}, host), INVALID_ARGUMENT, "dst_pitch");
  REFUSED(copy(gpu, {host.start, 0}), INVALID_ARGUMENT, "src_pitch");
  REFUSED(copy(host, {holed, 1000}), INVALID_ARGUMENT, "is not GPU memory");
  REFUSED(copy(gpu, {gpu.start + 512 * KiB, 1000}), INVALID_ARGUMENT, "is GPU memory");
  REFUSED(copy({read_only, 1000}, gpu), INVALID_ARGUMENT, "read-only");
  REFUSED(copy({gpu.start + MiB - 9599, 1000}, host), INVALID_ARGUMENT, "run past");
  REFUSED(copy(host, {gpu.start + MiB - 9599, 1000}), INVALID_ARGUMENT, "run past");
  REFUSED(copy(gpu, {freed, 600}, 1), UNKNOWN_POINTER, "may have been released");
  // One row in the middle is not mapped.
  REFUSED(copy(gpu, {holed, 64 * KiB}, 16), INVALID_ARGUMENT, "not mapped");
  REFUSED(copy({holed, 64 * KiB}, gpu, 16), INVALID_ARGUMENT, "not mapped");
  CHECK(Bytes(holed, holed + 512 * KiB) == Bytes(512 * KiB));
  // The second row is sound memory, but not of the first row's pool.
  REFUSED(copy(gpu, {std::min(host.start, other), size_t(std::abs(host.start - other))}, 2), INVALID_ARGUMENT,
          "run past");
  for (size_t huge : {SIZE_MAX, SIZE_MAX / 2 + 1, SIZE_MAX / 1000 + 2}) {
    REFUSED(copy(gpu, host, huge), INVALID_ARGUMENT, "");
    REFUSED(copy(gpu, {host.start, huge}, 1001), INVALID_ARGUMENT, "");
    REFUSED(copy({gpu.start, huge}, host, 1001), INVALID_ARGUMENT, "");
  }
  OK(pinned_copy_2d(copier, nullptr, 0, nullptr, 0, 0, 10, lane));
  OK(pinned_copy_2d(copier, nullptr, 0, nullptr, 0, 10, 0, lane));
  CHECK(copier.bytes_copied() == 0 && device.is_true() && block.is_true());
  pool.release(block.base);
}

TEST(a_row_in_a_released_block_refuses_the_copy, CUDA) {
  const Copier copier;
  const Lane lane;
  const Pool pool([](auto &it) { it.block_size = KiB, it.initial_blocks = it.max_blocks = 5; });
  char *first = pool.acquire(KiB);
  for (int more = 0; more < 4; more++) first = std::min(first, pool.acquire(KiB));
  pool.release(first + 3 * KiB);
  REFUSED(copy_rows(copier, lane, {on_gpu(lane), 100}, {first, KiB}, 100, 5), INVALID_ARGUMENT, "run past the block");
  CHECK_EQ(copier.bytes_copied(), 0);
  check_rows_both_ways(copier, lane, {first, 2 * KiB}, {on_gpu(lane), 100}, 100, 3);
  for (size_t slot : {0, 1, 2, 4}) pool.release(first + slot * KiB);
}

TEST(captured_rows_are_read_at_each_replay_and_keep_their_block, CUDA) {
  std::optional<Copier> copier(std::in_place);
  const Lane lane;
  Mirror source(lane, Memory::pinned, MiB), gpu(lane, Memory::gpu, MiB), back(lane, Memory::pinned, MiB);
  const End source_end{source.base + 1, 1000}, gpu_end{gpu.base + 2, 700}, back_end{back.base + 3, 601};
  Bytes pageable(MiB);
  cu::Handle executable = capture(lane, [&] {
    for (size_t height : {2, 1000}) {
      REFUSED(copy_rows(*copier, lane, gpu_end, {pageable.data(), 1000}, 650, height), UNSUPPORTED, "is pageable");
      REFUSED(copy_rows(*copier, lane, {pageable.data(), 1000}, gpu_end, 650, height), UNSUPPORTED, "is pageable");
    }
    OK(copy_rows(*copier, lane, gpu_end, source_end, 600, 1000));
    OK(copy_rows(*copier, lane, back_end, gpu_end, 600, 1000));
  });
  copier.reset();
  CHECK(gpu.is_true() && back.is_true());
  for (uint64_t seed : {1, 2}) {
    source.refill(seed);
    expect_rows(gpu, gpu_end, source, source_end, 600, 1000), expect_rows(back, back_end, gpu, gpu_end, 600, 1000);
    CU(GraphLaunch(executable, lane.stream));
    CHECK(gpu.is_true() && back.is_true());
  }
  OK(pinned_free(source.base)), OK(pinned_free(back.base));
  CHECK_EQ(process_stats().graph_bytes, 2 * MiB);
  CU(GraphExecDestroy(executable));
  CHECK(eventually([] { return OK(pinned_trim(0, nullptr)), process_stats().held_bytes == 0; }));
}
