// A kernel and the CPU use one block of a pinned::cccl_resource at one address.
#include <pinned/cccl.hpp>

__global__ void twice(int *numbers) { numbers[threadIdx.x] *= 2; }

int main() {
  constexpr int count = 256;
  cudaStream_t stream;
  if (cudaStreamCreate(&stream) != cudaSuccess) return std::puts("skipped: it compiles, but there is no GPU"), 77;

  const pinned::cccl_resource resource;
  int *numbers = static_cast<int *>(resource.allocate(stream, count * sizeof(int)));
  for (int at = 0; at < count; at++) numbers[at] = at;
  twice<<<1, count, 0, stream>>>(numbers);
  pinned::record_use(numbers, stream);
  pinned::wait(numbers);
  int wrong = 0;
  for (int at = 0; at < count; at++) wrong += numbers[at] != 2 * at;
  resource.deallocate(stream, numbers, count * sizeof(int));

  std::printf("%d of %d numbers are wrong; %s\n", wrong, count, cudaGetErrorString(cudaGetLastError()));
  return wrong != 0 || pinned::stats().in_use_blocks != 0;
}
