// The calls in which mapped memory differs most from cudaHostAlloc's. They need no CUDA headers, and are simulated too.
#include "support/test.hpp"

namespace cu {
CU_DECLARE(MemHostGetDevicePointer, _v2, DevicePointer *, void *, unsigned)
CU_DECLARE(MemsetD8, _v2, DevicePointer, unsigned char, size_t)
CU_DECLARE(MemsetD8Async, , DevicePointer, unsigned char, size_t, Stream)
CU_DECLARE(MemsetD32Async, , DevicePointer, unsigned, size_t, Stream)
CU_DECLARE(MemsetD2D8Async, , DevicePointer, size_t, unsigned char, size_t, size_t, Stream)
} // namespace cu

namespace {

// Checks three small and three large blocks from each source. Each check has to leave the other two blocks alone.
void check_blocks(void (*check)(char *block, size_t size)) {
  CHECK(cu::use_gpu());
  const Pool pool([](auto &config) { config.flags = PINNED_DEVICE_MAP; });
  for (const bool is_pooled : {false, true}) {
    for (const size_t size : {size_t(256), 6 * MiB}) {
      in_case(std::to_string(size) + (is_pooled ? " bytes from a pool" : " bytes from pinned_alloc"));
      char *blocks[3];
      for (char *&block : blocks) block = is_pooled ? pool.acquire(size) : allocate(size);
      for (char *block : blocks) {
        for (char *each : blocks) fill(each, size, 1);
        check(block, size);
        for (char *each : blocks) CHECK(each == block || holds(each, size, 1));
      }
      for (char *block : blocks) OK(pinned_free(block));
    }
  }
}

} // namespace

TEST(a_blocks_device_pointer_is_its_own_address, CUDA) {
  check_blocks([](char *block, size_t size) {
    for (const size_t offset : {size_t(0), size_t(1), size / 2, size - 1}) {
      cu::DevicePointer found = 0;
      CU(MemHostGetDevicePointer(&found, block + offset, 0));
      CHECK_EQ(found, block + offset);
    }
  });
}

TEST(the_drivers_memsets_fill_a_block, CUDA) {
  check_blocks([](char *block, size_t size) {
    const auto start = reinterpret_cast<cu::DevicePointer>(block);
    std::vector<char> expected(size, 1);
    const auto is_as_expected = [&] {
      CU(StreamSynchronize(nullptr));
      return std::memcmp(block, expected.data(), size) == 0;
    };
    CU(MemsetD8(start, 1, size));
    CHECK(is_as_expected());

    CU(MemsetD8Async(start + 1, 2, size - 2, nullptr));
    std::memset(&expected[1], 2, size - 2);
    CHECK(is_as_expected());

    CU(MemsetD32Async(start + size / 2, 0x03030303, size / 8, nullptr));
    std::memset(&expected[size / 2], 3, size / 2);
    CHECK(is_as_expected());

    CU(MemsetD2D8Async(start, size / 4, 4, size / 8, 4, nullptr));
    for (size_t row = 0; row < 4; row++) std::memset(&expected[row * size / 4], 4, size / 8);
    CHECK(is_as_expected());
  });
}
