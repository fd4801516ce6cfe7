// Stages batches through a small pool to the GPU, and reads them back.
#include "../driver.hpp"

#include <numeric>
#include <pinned.hpp>
#include <vector>

int main() {
  constexpr size_t batch = 1 << 18, batches = 16;
  if (!cu::use_gpu()) return std::puts("there is no GPU"), 1;
  cu::Stream stream;
  CU(StreamCreate(&stream, cu::non_blocking));
  pinned_pool_config_t config{};
  config.max_bytes = 4 * batch * sizeof(int);
  const pinned::pool pool(config);
  const pinned::copier copier(pinned_copier_config_t{});
  pinned::device_buffer<int> device(0, batches * batch);

  pinned_acquire_options_t patient{};
  patient.timeout_us = PINNED_WAIT_FOREVER;
  for (size_t first = 0; first < device.size(); first += batch) {
    pinned::buffer<int> staging(pool, batch, patient);
    std::iota(staging.begin(), staging.end(), int(first));
    copier.write(device, first, staging, stream);
  }
  std::vector<int> wanted(device.size()), got(device.size());
  std::iota(wanted.begin(), wanted.end(), 0);
  copier.read(got, device, 0, stream);
  std::puts(got == wanted ? "right" : "wrong");
}
