// What holds for every backing.
#include "support/test.hpp"

#include <fcntl.h>
#include <unistd.h>

static bool is_cuda(uint32_t backing) {
  return backing != PINNED_BACKING_OS_LOCKED && backing != PINNED_BACKING_PAGEABLE;
}

TEST(blocks_are_aligned_and_copy_in_one_call, ANY) {
  for (uint32_t backing : backings()) {
    Pool pool([&](auto &config) { set_backing(config, backing); });
    std::vector<char *> blocks;
    for (size_t size : {size_t{1}, size_t{257}, 4 * KiB - 1, 4 * KiB, 70 * KiB + 3, MiB, MiB + 1, 9 * MiB + 5}) {
      blocks.push_back(pool.acquire(size));
      CHECK_EQ(uintptr_t(blocks.back()) % (size < 4 * KiB ? 256 : 4096), 0);
      round_trip(blocks.back(), size);
    }
    for (char *block : blocks) CHECK(holds(block, query(block).size, query(block).size));
    for (char *block : blocks) pool.release(block);
    const size_t held = pool.stats().held_bytes;
    CHECK_EQ(pool.trim(), held);
  }
  CHECK_EQ(process_stats().held_bytes, 0);
  if (is_simulated()) CHECK_EQ(sim::count("pins") + sim::count("reservations") + sim::count("creations"), 0);
}

TEST(a_query_agrees_with_the_driver, ANY) {
  for (uint32_t backing : backings()) {
    pinned_alloc_options_t options = PINNED_INIT(pinned_alloc_options_t);
    options.backing = backing;
    void *first = nullptr, *block = nullptr;
    OK(pinned_alloc_with(300, &options, &first));
    OK(pinned_alloc_with(5000, &options, &block));
    for (size_t offset : {0, 1, 4096, 4999}) {
      const pinned_info_t info = query(static_cast<char *>(block) + offset);
      CHECK(info.base == block && info.size == 5000);
      CHECK_EQ(info.backing, backing == PINNED_BACKING_AUTO ? allocation_backing() : backing);
      CHECK_EQ(info.flags, is_cuda(info.backing) ? PINNED_PORTABLE | PINNED_DEVICE_MAP : 0);
      CHECK_EQ(driver_has_pinned(block), is_cuda(info.backing));
      CHECK_EQ(info.device_ptr != nullptr, is_cuda(info.backing));
    }
    pinned_info_t info = PINNED_INIT(pinned_info_t);
    REFUSED(pinned_query(static_cast<char *>(block) + 5000, &info), UNKNOWN_POINTER, "no block");
    OK(pinned_free(block));
    REFUSED(pinned_query(block, &info), UNKNOWN_POINTER, "released");
    OK(pinned_free(first));
  }
}

TEST(a_kernel_finds_a_block_at_its_device_pointer, CUDA) {
  CHECK(cu::use_gpu());
  const cu::WaitKernel kernel;
  for (uint32_t backing : backings()) {
    if (!is_cuda(backing)) continue;
    Pool pool([&](auto &config) { set_backing(config, backing); });
    char *first = pool.acquire(256), *block = pool.acquire(256);
    OK(pinned_memset(first, 0, 256));
    OK(pinned_memset(block, 1, 256));
    // It ends only if it reads this block, and not the start of the region.
    kernel.launch(static_cast<uint32_t *>(query(block).device_ptr), nullptr);
    CU(StreamSynchronize(nullptr));
    pool.release(first);
    pool.release(block);
  }
}

TEST(any_alignment_is_honoured, ANY) {
  for (uint32_t backing : backings()) {
    Pool pool([&](auto &config) { set_backing(config, backing); });
    for (size_t alignment : {size_t{1}, size_t{512}, 8 * KiB, 2 * MiB, 8 * MiB}) {
      pinned_acquire_options_t options = PINNED_INIT(pinned_acquire_options_t);
      options.alignment = alignment;
      for (size_t size : {size_t{100}, size_t{100}, 3 * MiB}) {
        void *block = nullptr;
        OK(pinned_pool_acquire_with(pool, size, &options, &block));
        CHECK_EQ(uintptr_t(block) % std::max<size_t>(alignment, 256), 0);
        round_trip(block, size);
        pool.release(block);
      }
    }
  }
}

TEST(reused_memory_is_zeroed_on_request, ANY) {
  for (size_t size : {size_t{100}, 64 * KiB, 40 * MiB + 1}) {
    char *dirty = allocate(size);
    std::memset(dirty, 0xFF, size);
    OK(pinned_free(dirty));
    char *clean = allocate(size, PINNED_ZERO);
    CHECK(clean == dirty);
    CHECK_EQ(std::count(clean, clean + size, 0), size);
    OK(pinned_free(clean));
  }
}

TEST(memset_stops_at_the_end_of_a_block, ANY) {
  const size_t size = 5 * MiB + 3;
  char *block = allocate(size, PINNED_ZERO);
  OK(pinned_memset(block + 4 * MiB, 7, MiB + 3));
  REFUSED(pinned_memset(block + 1, 9, size), INVALID_ARGUMENT, "run past");
  REFUSED(pinned_memset(block + 1, 9, SIZE_MAX), INVALID_ARGUMENT, "run past");
  CHECK(block[4 * MiB - 1] == 0 && block[4 * MiB] == 7 && block[size - 1] == 7);
  CHECK_EQ(std::count(block, block + size, 9), 0);
  char foreign[8];
  REFUSED(pinned_memset(foreign, 0, sizeof foreign), UNKNOWN_POINTER, "no block");
  OK(pinned_memset(nullptr, 0, 0));
  OK(pinned_free(block));
  REFUSED(pinned_memset(block, 0, 1), UNKNOWN_POINTER, "released");
}

TEST(a_large_allocation_is_one_region_that_goes_back_at_once, ANY) {
  const size_t size = 300 * MiB;
  char *block = allocate(size);
  CHECK_EQ(uintptr_t(block) % (2 * MiB), 0);
  CHECK_EQ(query(block + size - 1).region_size, size);
  if (has_cuda()) CHECK_EQ(query(block).backing, PINNED_BACKING_REGISTERED);
  round_trip(block, size);
  OK(pinned_free(block));
  CHECK_EQ(process_stats().held_bytes, 0);
  REFUSED(pinned_free(block), DOUBLE_FREE, "already released");
}

TEST(write_combined_and_ordinary_memory_never_mix, CUDA) {
  Pool combined([](auto &config) { config.flags = PINNED_WRITE_COMBINED; });
  CHECK(cu::use_gpu());
  std::mt19937 random(1);
  for (int i = 0; i < 300; i++) {
    const size_t size = size_t{256} << random() % 15, way = random() % 3;
    char *block = way == 2 ? combined.acquire(size) : allocate(size, way ? PINNED_WRITE_COMBINED : 0);
    unsigned flags = 0;
    CU(MemHostGetFlags(&flags, block));
    CHECK_EQ(flags & PINNED_WRITE_COMBINED, way ? PINNED_WRITE_COMBINED : 0);
    CHECK_EQ(query(block).flags & PINNED_WRITE_COMBINED, flags & PINNED_WRITE_COMBINED);
    OK(pinned_free(block));
  }
}

TEST(blocks_take_direct_reads, ANY) {
  const int file = open("/proc/self/exe", O_RDONLY | O_DIRECT);
  if (file < 0) skip("this file system has no direct I/O");
  for (uint32_t backing : backings()) {
    Pool pool([&](auto &config) { set_backing(config, backing); });
    char *small = pool.acquire(256), *block = pool.acquire(8 * KiB);
    CHECK_EQ(pread(file, block, 8 * KiB, 0), 8 * KiB);
    CHECK(std::memcmp(block, "\177ELF", 4) == 0);
    pool.release(block);
    pool.release(small);
  }
}
