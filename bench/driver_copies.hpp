// The driver's own calls for rows and for batches, which are the peers of several rows of the benchmark.
#pragma once

#include "peers.hpp"

namespace cu {

// CUDA_MEMCPY2D.
struct Copy2d {
  struct End {
    size_t x, y;
    int memory_type;
    const void *host, *device, *array;
    size_t pitch;
  } from, to;
  size_t width, height;
};

CU_DECLARE(Memcpy2DAsync, _v2, const Copy2d *, Stream)
CU_DECLARE(MemcpyBatchAsync, , void **, const void **, size_t *, size_t, const int *, size_t *, size_t, size_t *,
           Stream)

} // namespace cu

inline void driver_copy_2d(bool up, const void *host, size_t host_pitch, const void *device, size_t device_pitch,
                           size_t width, size_t height, cu::Stream stream) {
  constexpr int host_memory = 1, device_memory = 2;
  const cu::Copy2d::End near{0, 0, host_memory, host, nullptr, nullptr, host_pitch},
      far{0, 0, device_memory, nullptr, device, nullptr, device_pitch};
  const cu::Copy2d copy{up ? near : far, up ? far : near, width, height};
  CU(Memcpy2DAsync(&copy, stream));
}
