// Pinning the caller's own memory.
#include "support/test.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

static char *map(size_t size, int protection = PROT_READ | PROT_WRITE, int flags = MAP_PRIVATE | MAP_ANONYMOUS,
                 int file = -1) {
  void *memory = mmap(nullptr, size, protection, flags, file, 0);
  CHECK(memory != MAP_FAILED);
  return static_cast<char *>(memory);
}

static bool is_pinned(const void *pointer) {
  return has_cuda() ? driver_has_pinned(pointer) : process_bytes("VmLck") > 0;
}

TEST(a_registered_range_is_pinned_counted_and_described, ANY) {
  char *memory = map(MiB), *start = memory + 5;
  const size_t size = MiB - 100;
  OK(pinned_register(start, size, PINNED_PORTABLE));
  CHECK(is_pinned(start));
  round_trip(start, size);
  const pinned_info_t info = query(start + size - 1);
  CHECK(info.base == start && info.size == size && (info.device_ptr != nullptr) == has_cuda());
  CHECK_EQ(info.backing, has_cuda() ? PINNED_BACKING_REGISTERED : PINNED_BACKING_OS_LOCKED);
  CHECK(process_stats().registered_bytes == size && process_stats().held_bytes == 0);
  REFUSED(pinned_memset(start + 1, 0, size), INVALID_ARGUMENT, "run past");
  REFUSED(pinned_free(start), UNKNOWN_POINTER, "pinned_unregister");
  REFUSED(pinned_unregister(start + 1), INNER_POINTER, "by its start");
  OK(pinned_unregister(start));
  CHECK(!is_pinned(start) && holds(start, size, size));
  REFUSED(pinned_unregister(start), UNKNOWN_POINTER, "not registered");
  CHECK_EQ(process_stats().registered_bytes, 0);
}

TEST(a_range_that_we_pinned_is_never_pinned_again, ANY) {
  char *memory = map(MiB), *start = memory + 256 * KiB;
  OK(pinned_register(start, 128 * KiB, 0));
  OK(pinned_register(start + 128 * KiB, 128 * KiB, 0));
  REFUSED(pinned_register(start, 128 * KiB, 0), ALREADY_PINNED, "unregister it first");
  REFUSED(pinned_register(start + 100, 100, 0), ALREADY_PINNED, "");
  REFUSED(pinned_register(start, 256 * KiB, 0), ALREADY_PINNED, "");
  REFUSED(pinned_register(start - 1, 2, 0), OVERLAP, "1 of its bytes");
  REFUSED(pinned_register(start + 256 * KiB - 1, 4 * KiB, 0), OVERLAP, "");
  REFUSED(pinned_register(memory, MiB, 0), OVERLAP, "");
  REFUSED(pinned_register(allocate(100), 100, 0), ALREADY_PINNED, "memory of this library");
  CHECK_EQ(process_stats().registered_bytes, 256 * KiB);
}

TEST(new_pages_at_a_registered_address_are_not_taken_for_pinned, ANY) {
  char *memory = map(64 * KiB);
  OK(pinned_register(memory, 64 * KiB, 0));
  CHECK(mmap(memory, 64 * KiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == memory);
  REFUSED(pinned_register(memory, 64 * KiB, 0), ALREADY_PINNED, "unregister it first");
  OK(pinned_unregister(memory));
  OK(pinned_register(memory, 64 * KiB, 0));
  round_trip(memory, 64 * KiB);
}

TEST(what_the_program_pinned_itself_is_refused_and_left_pinned, CUDA) {
  CHECK(cu::use_gpu());
  char *memory = map(MiB), *start = memory + 256 * KiB;
  void *allocated = nullptr;
  CU(MemHostRegister(start, 256 * KiB, 0));
  CU(MemHostAlloc(&allocated, MiB, 0));
  for (char *pinned : {start, static_cast<char *>(allocated)}) {
    REFUSED(pinned_register(pinned, 256 * KiB, 0), ALREADY_PINNED, "the program");
    REFUSED(pinned_register(pinned + 77, KiB, PINNED_ALLOW_PAGEABLE), ALREADY_PINNED, "the program");
    REFUSED(pinned_unregister(pinned), UNKNOWN_POINTER, "not registered through this library");
    CHECK(driver_has_pinned(pinned));
  }
  REFUSED(pinned_register(memory, 300 * KiB, 0), OVERLAP, "part of it");
  REFUSED(pinned_register(start, 300 * KiB, 0), OVERLAP, "part of it");
  REFUSED(pinned_register(memory, MiB, 0), OVERLAP, "part of it");
  CHECK_EQ(process_stats().registered_bytes, 0);
  CU(MemHostUnregister(start));
}

TEST(small_buffers_on_one_page_are_released_in_either_order, ANY) {
  char *page = map(4 * KiB), *buffers[] = {page + 8, page + 108};
  for (int first : {0, 1}) {
    for (char *buffer : buffers) OK(pinned_register(buffer, 100, 0));
    for (char *buffer : buffers) round_trip(buffer, 100);
    OK(pinned_unregister(buffers[first]));
    CHECK(is_pinned(buffers[1 - first]));
    round_trip(buffers[1 - first], 100);
    OK(pinned_unregister(buffers[1 - first]));
    CHECK(!is_pinned(buffers[0]) && !is_pinned(buffers[1]));
  }
}

TEST(buffers_on_one_page_have_to_agree_on_being_read_only, CUDA) {
  for (uint32_t first : {0, PINNED_READ_ONLY}) {
    in_case(first ? "the read-only one first" : "the writable one first");
    char *page = map(8 * KiB);
    OK(pinned_register(page, 100, first));
    OK(pinned_register(page + 4 * KiB, 100, first ^ PINNED_READ_ONLY));
    OK(pinned_register(page + 100, 100, first));
    REFUSED(pinned_register(page + 200, 100, first ^ PINNED_READ_ONLY), CUDA, "differs in PINNED_READ_ONLY");
  }
}

TEST(a_read_only_mapping_needs_its_flag, ANY) {
  char *memory = map(64 * KiB, PROT_READ, MAP_PRIVATE, open("/proc/self/exe", O_RDONLY));
  REFUSED(pinned_register(memory, 64 * KiB, 0), INVALID_ARGUMENT, "pass PINNED_READ_ONLY");
  OK(pinned_register(memory, 64 * KiB, PINNED_READ_ONLY));
  CHECK(is_pinned(memory) && (query(memory).flags & PINNED_READ_ONLY));
  REFUSED(pinned_memset(memory, 0, 1), INVALID_ARGUMENT, "PINNED_READ_ONLY");
  OK(pinned_unregister(memory));
}

TEST(a_shared_file_mapping_works_with_the_flag_that_it_needs, ANY) {
  char name[] = "shared-XXXXXX";
  const int in_memory = memfd_create("shared", 0), on_disk = mkstemp(name);
  CHECK(unlink(name) == 0);
  for (int file : {in_memory, on_disk}) {
    CHECK(ftruncate(file, 64 * KiB) == 0);
    char *memory = map(64 * KiB, PROT_READ | PROT_WRITE, MAP_SHARED, file);
    const pinned_status_t status = pinned_register(memory, 64 * KiB, 0);
    // On a real machine it depends on the file system.
    if (file == on_disk && (is_simulated() || status != PINNED_OK)) {
      REFUSED(status, INVALID_ARGUMENT, name);
      OK(pinned_register(memory, 64 * KiB, PINNED_READ_ONLY));
    }
    CHECK(is_pinned(memory));
    OK(pinned_unregister(memory));
  }
}

TEST(a_range_with_no_memory_behind_it_is_refused_with_the_cause, ANY) {
  OK(pinned_free(allocate(1)));
  char *memory = map(3 * MiB);
  CHECK(mprotect(memory + 2 * MiB, 64 * KiB, PROT_NONE) == 0);
  REFUSED(pinned_register(memory + 2 * MiB - 1, 2, PINNED_READ_ONLY), INVALID_ARGUMENT, "cannot be read");
  CHECK(munmap(memory + MiB, 64 * KiB) == 0);
  REFUSED(pinned_register(memory, 2 * MiB, PINNED_ALLOW_PAGEABLE), INVALID_ARGUMENT, "not mapped");
  CHECK_EQ(process_stats().registered_bytes, 0);
}

TEST(gpu_memory_is_refused, CUDA) {
  CHECK(cu::use_gpu());
  cu::DevicePointer device = 0;
  CU(MemAlloc(&device, MiB));
  REFUSED(pinned_register(reinterpret_cast<void *>(device), MiB, 0), INVALID_ARGUMENT, "GPU memory");
}

TEST(a_failed_unregister_leaves_the_range_charged, SIMS) {
  char *memory = map(MiB);
  OK(pinned_register(memory, MiB, 0));
  sim::fail("cuMemHostUnregister", cu::unknown);
  REFUSED(pinned_unregister(memory), CUDA, "stays registered");
  CHECK(process_stats().registered_bytes == MiB && query(memory).size == MiB && driver_has_pinned(memory));
  sim::heal();
  OK(pinned_unregister(memory));
  CHECK_EQ(process_stats().registered_bytes + sim::count("pins"), 0);
}

TEST(memory_that_a_trim_cannot_unpin_stays_counted_and_usable, SIM) {
  for (auto [backing, call] : {std::pair{PINNED_BACKING_REGISTERED, "cuMemHostUnregister"},
                               {PINNED_BACKING_HOST_ALLOC, "cuMemFreeHost"},
                               {PINNED_BACKING_MAPPED, "cuMemUnmap"}}) {
    Pool pool([&, backing = backing](auto &config) { config.backing = backing, config.initial_bytes = 4 * MiB; });
    sim::fail(call, cu::unknown);
    REFUSED(pinned_pool_trim(pool, 0, nullptr), CUDA, "could not give back");
    char *block = pool.acquire(4 * MiB);
    round_trip(block, 4 * MiB);
    CHECK(pool.stats().misses == 0 && query(block).size == 4 * MiB);
    pool.release(block);
    sim::heal();
    CHECK_EQ(pool.trim(), 4 * MiB);
  }
}

TEST(of_threads_that_register_one_range_exactly_one_wins, ANY) {
  char *memory = map(MiB);
  for (int round = 0; round < 20; round++) {
    std::atomic<int> registered = 0, unregistered = 0;
    on_threads(4, [&](int) {
      const pinned_status_t status = pinned_register(memory, MiB, 0);
      if (status == PINNED_OK)
        registered++;
      else
        REFUSED(status, ALREADY_PINNED, "");
      CHECK(is_pinned(memory));
    });
    on_threads(4, [&](int) { unregistered += pinned_unregister(memory) == PINNED_OK; });
    CHECK(registered == 1 && unregistered == 1);
  }
}
