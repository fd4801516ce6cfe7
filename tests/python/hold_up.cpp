// Lets the Python tests hold a stream up.
#include "driver.hpp"

static const cu::WaitKernel &kernel() {
  static const cu::WaitKernel loaded;
  return loaded;
}

// Makes the first GPU current. This may wait for running kernels.
extern "C" uint32_t *new_flag() {
  void *flag = nullptr;
  if (!cu::use_gpu()) return nullptr;
  kernel();
  CU(MemHostAlloc(&flag, sizeof(uint32_t), 3));
  return static_cast<uint32_t *>(flag);
}

extern "C" void wait_for_flag(const uint32_t *flag, cu::Stream stream) { kernel().launch(flag, stream); }
