#include <algorithm>
#include <pinned/cccl.hpp>
#include <rmm/device_uvector.hpp>

void send_ones(const pinned::pool &pool, float *device, size_t count, cuda::stream_ref stream) {
  rmm::device_uvector<float> staging(count, stream, pinned::cccl_resource(pool));
  std::fill_n(staging.data(), count, 1.0f);
  cudaMemcpyAsync(device, staging.data(), count * sizeof(float), cudaMemcpyDefault, stream.get());
} // Nothing waits here, and the block is not reused until the stream is past the copy.
