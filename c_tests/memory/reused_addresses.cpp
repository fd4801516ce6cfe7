// A device reset unpins every registration, so the program may unmap one without unregistering it.
#include "support/gpu.hpp"

#include <sys/mman.h>
#include <utility>

namespace {

constexpr size_t size = 4 * MiB;

// Registers four times `size` at `memory`, resets the device, and returns a block that has taken those addresses.
char *replace_registration_by_block(char *memory) {
  OK(pinned_register(memory, 4 * size, 0));
  CHECK_EQ(cu::DevicePrimaryCtxReset(0), 0);
  // The range is unmapped just as the library maps its region, so that nothing else takes the addresses.
  os::on("mmap", [memory, first = true](long *with) mutable {
    const bool is_the_region = size <= size_t(with[1]) && size_t(with[1]) <= 2 * size;
    if (is_the_region && std::exchange(first, false)) CHECK(munmap(memory, 4 * size) == 0), with[0] = long(memory);
    return std::nullopt;
  });
  char *block = allocate_with(size, [](auto &it) { it.block_size = MiB; });
  CHECK(memory <= block && block < memory + size);
  return block;
}

} // namespace

TEST(a_block_may_take_the_addresses_of_a_registration_from_before_a_reset, SIM) {
  char *memory = map_untouched(4 * size), *block = replace_registration_by_block(memory);
  CHECK_EQ(query(block + 1).size, size);
  OK(pinned_unregister(memory));
  CHECK_EQ(query(block + 1).size, size);
  OK(pinned_free(block));
  OK(pinned_trim(0, nullptr));
  check_nothing_is_held();
}

TEST(a_new_registration_replaces_one_whose_addresses_a_block_had_taken, SIM) {
  char *start = map_untouched(5 * size), *stale = start + size;
  OK(pinned_free(replace_registration_by_block(stale)));
  OK(pinned_trim(0, nullptr));
  CHECK(mmap(stale, MiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == stale);
  OK(pinned_register(start, size + MiB, 0));
  CHECK_EQ(process_stats().registered_bytes, size + MiB);
  CHECK_EQ(query(stale).size, size + MiB);
  OK(pinned_unregister(start));
  check_nothing_is_held();
}
