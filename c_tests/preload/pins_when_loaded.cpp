// A plug-in that pins and copies in a constructor, which runs under the dynamic loader's lock.
#include "driver.hpp"

#include <vector>

namespace cu {
CU_DECLARE(DevicePrimaryCtxReset, _v2, int)
}

__attribute__((constructor)) static void pin_and_copy() {
  constexpr size_t size = 16 << 20;
  void *block = nullptr;
  cu::DevicePointer device = 0;
  CU(MemHostAlloc(&block, size, 0));
  CU(MemAlloc(&device, size));
  CU(MemcpyHtoDAsync(device, std::vector<char>(size).data(), size, nullptr));
  CU(DevicePrimaryCtxReset(0));
}
