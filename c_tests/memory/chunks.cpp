// Large regions, which are registered in chunks.
#include "support/gpu.hpp"

#include <sys/mman.h>
#include <sys/utsname.h>

namespace {

constexpr size_t block = 5 * MiB, blocks = 40, size = blocks * block;

// The chunks are few, cut no block, and are what the driver has: a copy across the end of one fails.
void check_chunks(char *memory, size_t bytes, size_t block_size) {
  const auto ends = chunk_ends(memory + bytes / 2);
  CHECK(ends.size() > 1 && ends.size() <= bytes / (16 * MiB) + 1 && ends.back() == bytes);
  CHECK(cu::use_gpu());
  static Lane lane;
  size_t start = 0;
  for (size_t end : ends) {
    CHECK(start % block_size == 0 && end - start <= std::max(64 * MiB, block_size));
    CHECK_EQ(query(memory + end - 1).region_base, memory + start);
    round_trip(memory + start, end - start);
    if (end < bytes) CHECK(cu::MemcpyHtoDAsync(lane.buffer, memory + end - 1, 2, lane.stream) != 0);
    start = end;
  }
}

// Lets memory be pinned that is not there: the pages pass for reserved huge ones, and only those that are used come in.
void pretend_endless_memory() {
  os::pretend_file("/proc/meminfo", "MemTotal: 4000000000 kB\nMemAvailable: 4000000000 kB\nHugepagesize: 2048 kB\n");
  os::pretend_file("/proc/self/mountinfo", "");
  os::on("memfd_create", [](long *with) { return with[1] &= ~MFD_HUGETLB, std::nullopt; });
  os::on("madvise", [](long *) { return 0; });
}

void pretend_kernel(const char *release) {
  os::on("uname", [=](long *with) { return std::strcpy(reinterpret_cast<utsname *>(with[0])->release, release), 0; });
}

// A capture has the driver check each copy without running it.
void check_that_each_copies(const std::vector<char *> &starts, size_t bytes) {
  CHECK(cu::use_gpu());
  Lane lane(bytes);
  cu::Handle graph = nullptr;
  CU(StreamBeginCapture(lane.stream, cu::global_mode));
  for (char *start : starts) CHECK(driver_has_pinned(start)), lane.upload(start, bytes);
  CU(StreamEndCapture(lane.stream, &graph));
}

} // namespace

TEST(chunks_end_on_the_boundaries_of_blocks_of_any_size, CUDA) {
  for (size_t block_size : {size_t{1}, size_t{1000003}, 5 * MiB, 70 * MiB + 1}) {
    in_case("blocks of " + std::to_string(block_size));
    const size_t bytes = 150 * MiB + 77;
    char *ours = allocate_with(bytes, [&](auto &it) { it.block_size = block_size; }),
         *theirs = map_untouched(bytes + 3) + 3;
    CHECK_LE(process_stats().held_bytes, bytes + 64 * KiB);
    OK(try_register(theirs, bytes, [&](auto &it) { it.block_size = block_size; }));
    for (char *memory : {ours, theirs}) check_chunks(memory, bytes, block_size);
    OK(pinned_free(ours)), OK(pinned_unregister(theirs));
    CHECK(!driver_has_pinned(theirs) && !driver_has_pinned(theirs + bytes - 1));
    CHECK_EQ(process_stats().held_bytes + process_stats().registered_bytes, 0);
    munmap(theirs - 3, bytes + 3);
  }
}

TEST(without_a_block_size_one_copy_spans_everything, ANY) {
  for (size_t bytes : {100 * MiB, 300 * MiB}) {
    char *memory = allocate(bytes);
    CHECK(chunk_ends(memory) == std::vector<size_t>{bytes});
    round_trip(memory, bytes);
    OK(pinned_free(memory));
  }
}

TEST(no_slot_crosses_a_chunk_and_the_pool_never_grows, CUDA) {
  for (size_t slot : {5 * MiB, 3 * MiB + 4097}) {
    Pool pool([&](auto &it) { it.block_size = slot, it.initial_blocks = it.max_blocks = blocks; });
    const pinned_stats_t before = pool.stats();
    CHECK_EQ(before.free_blocks, blocks);
    std::vector<char *> slots;
    while (slots.size() < blocks) slots.push_back(pool.acquire(slot)), round_trip(slots.back(), slot);
    CHECK_LE(query(slots[0]).region_size, 64 * MiB);
    CHECK(pool.stats().misses == 0 && pool.stats().driver_ns == before.driver_ns);
    while (slots.size() > 1) pool.release(slots.back()), slots.pop_back();
    CHECK_EQ(pool.trim(), 0);
    pool.release(slots[0]);
    CHECK_EQ(pool.trim(), before.held_bytes);
  }
}

TEST(six_hundred_gibibytes_are_pinned_in_chunks, SIM) {
  pretend_endless_memory();
  const size_t bytes = 600 * GiB;
  auto configure = [](auto &it) { it.huge_pages = PINNED_HUGE_PAGES_REQUIRE_RESERVED; };
  REFUSED(try_allocate(bytes, configure), UNSUPPORTED, "set a block_size");
  CHECK_EQ(sim::count("cuMemHostRegister"), 0);
  char *memory = allocate_with(bytes, [&](auto &it) { configure(it), it.block_size = block; });
  const auto ends = chunk_ends(memory);
  CHECK(ends.back() == bytes && std::all_of(ends.begin(), ends.end(), [](size_t end) { return end % block == 0; }));
  CHECK_EQ(sim::count("pinned_bytes"), bytes);
  std::vector<char *> starts;
  for (size_t at = 0; at < bytes; at += block) starts.push_back(memory + at);
  check_that_each_copies(starts, block);
  for (size_t at : {size_t{0}, ends[0] - block, ends[0], ends[ends.size() - 2], bytes - block})
    round_trip(memory + at, block);
  OK(pinned_free(memory));
  CHECK_EQ(process_stats().held_bytes, 0);
}

TEST(a_second_block_is_never_cut_from_the_rest_of_a_huge_page, SIM) {
  pretend_endless_memory();
  os::pretend_file("/proc/meminfo", "MemTotal: 4000000000 kB\nMemAvailable: 4000000000 kB\nHugepagesize: 524288 kB\n");
  for (int i = 0; i < 2; i++) {
    char *memory = allocate_with(20 * (block + 100), [](auto &it) {
      it.huge_pages = PINNED_HUGE_PAGES_REQUIRE_RESERVED, it.block_size = block + 100;
    });
    for (size_t end : chunk_ends(memory)) CHECK_EQ(end % (block + 100), 0);
  }
}

TEST(a_registration_that_would_leak_is_never_tried, SIMS) {
  for (const char *release : {"6.11.0-19-generic", "6.11.0-rc1"})
    passes_in_child([&] {
      pretend_endless_memory(), pretend_kernel(release);
      const size_t bytes = 2 * GiB + 4 * MiB;
      auto reserved = [](auto &it) { it.huge_pages = PINNED_HUGE_PAGES_REQUIRE_RESERVED; };
      REFUSED(try_allocate(bytes, reserved), UNSUPPORTED, "Linux 6.11");
      for (uint32_t flags : {PINNED_DEVICE_MAP, PINNED_WRITE_COMBINED})
        REFUSED(try_allocate(bytes, [&](auto &it) { it.flags = flags; }), UNSUPPORTED, "Linux 6.11");
      REFUSED(try_allocate(bytes, [](auto &it) { it.backing = PINNED_BACKING_HOST_ALLOC; }), UNSUPPORTED, "Linux 6.11");
      if (machine_is("old")) REFUSED(try_allocate(bytes, [](auto &) {}), UNSUPPORTED, "Linux 6.11");
      CHECK_EQ(sim::count("cuMemHostAlloc"), 0);
      char *theirs = map_untouched(bytes);
      REFUSED(pinned_register(theirs, bytes, 0), UNSUPPORTED, "set a block_size");
      REFUSED(pinned_register(theirs + 1, 2 * GiB, 0), UNSUPPORTED, "set a block_size");
      if (machine_is("sim")) {
        char *whole = allocate(bytes);
        CHECK_EQ(query(whole).backing, PINNED_BACKING_MAPPED);
        check_that_each_copies({whole}, bytes);
      }
      CHECK_EQ(sim::count("cuMemHostRegister"), 0);
      Pool mixed([&](auto &it) { reserved(it), it.initial_bytes = bytes; });
      CHECK(sim::count("cuMemHostRegister") == 2 && mixed.stats().largest_free_bytes == 2 * GiB);
      OK(try_register(theirs, bytes, [](auto &it) { it.block_size = GiB; }));
      CHECK_EQ(chunk_ends(theirs).size(), 3);
    });
  for (const char *release : {"6.10.14", "6.12.8", "6.13.0-rc1", "6.14.0"})
    passes_in_child([&] {
      pretend_endless_memory(), pretend_kernel(release);
      OK(pinned_register(map_untouched(3 * GiB), 3 * GiB, 0));
    });
}

TEST(a_region_that_is_half_unpinned_is_never_handed_out, SIMS) {
  Pool pool([](auto &it) { it.block_size = block, it.initial_blocks = blocks; });
  sim::fail("cuMemHostUnregister", cu::unknown, sim::for_good, 2);
  REFUSED(pinned_pool_trim(pool, 0, nullptr), CUDA, "could not give back");
  CHECK(pool.stats().held_bytes == 0 && process_stats().quarantined_bytes == size);
  OK(pinned_set_limit(size + MiB));
  REFUSED(try_allocate(10 * MiB, [](auto &) {}), OUT_OF_MEMORY, "pinned_set_limit");
  sim::heal();
  OK(pinned_trim(0, nullptr));
  check_nothing_is_held();

  char *theirs = map_untouched(size);
  OK(try_register(theirs, size, [](auto &it) { it.block_size = block; }));
  sim::fail("cuMemHostUnregister", cu::unknown, 1, 2);
  REFUSED(pinned_unregister(theirs), CUDA, "stays registered");
  CHECK(query(theirs).backing == PINNED_BACKING_PAGEABLE && !query(theirs).device_ptr &&
        process_stats().registered_bytes == size);
  OK(pinned_unregister(theirs));
  check_nothing_is_held();
}

TEST(a_range_that_is_partly_the_programs_is_left_as_it_was, CUDA) {
  char *theirs = map_untouched(size);
  CHECK(cu::use_gpu());
  CU(MemHostRegister(theirs + 130 * MiB, MiB, 0));
  REFUSED(try_register(theirs, size, [](auto &it) { it.block_size = block; }), OVERLAP, "part of it");
  CHECK(!driver_has_pinned(theirs) && driver_has_pinned(theirs + 130 * MiB));
}

TEST(a_chunked_region_that_is_released_on_a_stream_is_reused_whole, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto chunked = [](size_t bytes) {
    return allocate_with(bytes, [](auto &it) { it.block_size = block, it.flags = PINNED_ZERO; });
  };
  char *first = chunked(size);
  first[size - 1] = 1;
  lane.hold_up();
  OK(pinned_free_after(first, lane));
  char *second = chunked(size);
  CHECK(second != first);
  lane.finish();
  CHECK(chunked(size / 2) != first);
  CHECK(chunked(size) == first && first[size - 1] == 0);
}

TEST(chunked_regions_that_are_released_on_a_stream_do_not_pile_up, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  for (size_t bytes = size; bytes > size - 5 * MiB; bytes -= MiB) {
    OK(pinned_free_after(allocate_with(bytes, [](auto &it) { it.block_size = block; }), lane));
    lane.finish();
  }
  CHECK_EQ(process_stats().held_bytes, size);
  OK(pinned_free_after(allocate(1, PINNED_SHAREABLE), lane));
  lane.finish();
  OK(pinned_free(allocate(1, PINNED_SHAREABLE)));
  CHECK_EQ(process_stats().held_bytes, 0);
}
