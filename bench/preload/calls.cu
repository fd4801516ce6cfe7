// Times single calls of the CUDA runtime, which is linked statically. With any argument it only starts CUDA and ends.
#include "report.hpp"

#include <cstdlib>
#include <cstring>

#define CUDA(call) check(cuda##call, #call)

namespace {

constexpr size_t KiB = 1 << 10, MiB = 1 << 20;

void check(cudaError_t status, const char *call) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "cuda%s failed: %s\n", call, cudaGetErrorName(status));
  std::exit(1);
}

__global__ void increment(char *byte) { ++*byte; }

void pin_copy_and_free(char *device, size_t size) {
  char *host = nullptr;
  CUDA(MallocHost(&host, size));
  host[size - 1] = 1;
  CUDA(Memcpy(device, host, size, cudaMemcpyHostToDevice));
  CUDA(FreeHost(host));
}

} // namespace

int main(int count, char **) {
  char *device = nullptr;
  CUDA(Malloc(&device, 64 * MiB));
  if (count > 1) return 0;

  std::vector<char> host(64 * MiB);
  for (size_t index = 0; index < host.size(); index++) host[index] = char(index % 251);
  CUDA(Memcpy(device, host.data(), host.size(), cudaMemcpyHostToDevice));
  report_time("cudaMallocHost, a copy and cudaFreeHost: 64 KiB", 201, 1, [&] { pin_copy_and_free(device, 64 * KiB); });
  report_time("cudaMallocHost, a copy and cudaFreeHost: 16 MiB", 31, 1, [&] { pin_copy_and_free(device, 16 * MiB); });

  constexpr int calls = 500;
  report_time("A pageable upload of 1 KiB", 51, calls, [&] {
    for (int call = 0; call < calls; call++) CUDA(MemcpyAsync(device, host.data(), KiB, cudaMemcpyHostToDevice));
    CUDA(DeviceSynchronize());
  });
  report_time("A launch", 51, calls, [&] {
    for (int call = 0; call < calls; call++) increment<<<1, 1>>>(device);
    CUDA(DeviceSynchronize());
  });
  report_time("A pageable 2D download of 32 MiB", 5, 1, [&] {
    CUDA(Memcpy2D(host.data(), 16 * KiB, device + 32 * MiB, 8 * KiB, 8 * KiB, 4096, cudaMemcpyDeviceToHost));
  });
  CUDA(Memcpy(host.data(), device, 32 * MiB, cudaMemcpyDefault));
  report_result("bytes", host.data(), host.size());
}
