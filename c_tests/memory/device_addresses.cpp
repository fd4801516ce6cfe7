// Registered memory that has another address on the GPU, as on WSL2. A real GPU runs these with the addresses it has.
#include "support/copier.hpp"

namespace {

constexpr size_t size = 8 * MiB;

// Registered memory of each origin: a block, two neighbouring registrations of ours, and one of the program's.
std::vector<char *> registered_memory() {
  char *block = allocate_with(size, [](auto &it) { it.backing = PINNED_BACKING_REGISTERED; });
  char *ours = map_untouched(size), *theirs = map_untouched(size);
  OK(pinned_register(ours, size / 2, 0));
  OK(pinned_register(ours + size / 2, size / 2, 0));
  CU(MemHostRegister(theirs, size, 3));
  return {block, ours, theirs};
}

// Uploads `count` pieces from the middle of `host` in reverse order, and downloads them to where they came from.
void check_batches(const Copier &copier, const Lane &lane, char *host, size_t count, size_t piece) {
  const size_t bytes = count * piece;
  char *first = host + (size - bytes) / 2 + 100;
  std::vector<pinned_copy_t> up, down;
  for (size_t i = 0; i < count; i++) {
    char *gpu = on_gpu(lane) + (count - 1 - i) * piece;
    up.push_back({gpu, first + i * piece, piece});
    down.push_back({first + i * piece, gpu, piece});
  }
  write_gpu(lane, Bytes(bytes));
  fill(first, bytes, count);
  OK(pinned_copy_batch(copier, up.data(), count, lane));
  CHECK(read_gpu(lane, on_gpu(lane), piece) == Bytes(first + bytes - piece, first + bytes));
  std::memset(first, 0, bytes);
  OK(pinned_copy_batch(copier, down.data(), count, lane));
  CU(StreamSynchronize(lane.stream));
  CHECK(holds(first, bytes, count));
}

} // namespace

TEST(batches_of_registered_memory_arrive_whatever_its_device_address, CUDA) {
  setenv("SIM_SAME_ADDRESS", "0", 1);
  // This makes the staging, and so the kernel's table, registered memory too.
  setenv("SIM_MAPS_HOST", "0", 1);
  for (uint32_t flags : {0u, uint32_t{PINNED_NO_KERNEL}}) {
    const Copier copier([&](auto &it) { it.flags = flags; });
    const Lane lane(size);
    for (char *host : registered_memory()) {
      check_batches(copier, lane, host, 4, 16 * KiB);
      check_batches(copier, lane, host, 100, KiB);
      check_batches(copier, lane, host, 3, 2 * MiB);
    }
    CHECK_EQ(copier.stats().gathered_bytes > 0, flags == 0);
  }
}

TEST(a_query_gives_the_address_at_which_kernels_find_registered_memory, SIMS) {
  setenv("SIM_SAME_ADDRESS", "0", 1);
  char *block = allocate_with(MiB, [](auto &it) { it.backing = PINNED_BACKING_REGISTERED; });
  CHECK(cu::use_gpu());
  const auto get = reinterpret_cast<int (*)(void **, void *, unsigned)>(cu::symbol("cuMemHostGetDevicePointer_v2"));
  void *expected = nullptr;
  CHECK_EQ(get(&expected, block, 0), 0);
  CHECK(expected != block && query(block).device_ptr == expected);
}
