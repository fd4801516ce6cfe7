// Takes buffers from a pool and sends them to the GPU and back, then shows the copier. Every byte is checked.
#include "demo.hpp"

#include <cinttypes>
#include <cstring>
#include <vector>

namespace {

constexpr size_t largest = 16 * MiB;

uint8_t pattern(size_t step, size_t offset) { return static_cast<uint8_t>(step * 31 + offset + (offset >> 11)); }

// Copies through the GPU, or through ordinary memory if there is none.
class Link {
public:
  Link() : has_gpu_(cu::use_gpu()) {
    if (!has_gpu_) {
      std::puts("No CUDA GPU here: the pool uses OS-locked memory, and the CPU stands in for the copies.");
      stand_in_.resize(largest);
      return;
    }
    char name[128];
    CU(DeviceGetName(name, sizeof name, 0));
    std::printf("Copying through %s.\n", name);
    CU(MemAlloc(&device_, largest));
    CU(StreamCreate(&stream_, cu::non_blocking));
  }

  bool has_gpu() const { return has_gpu_; }

  void round_trip(void *to, const void *from, size_t size) {
    if (!has_gpu_) {
      std::memcpy(stand_in_.data(), from, size);
      std::memcpy(to, stand_in_.data(), size);
      return;
    }
    CU(MemcpyHtoDAsync(device_, from, size, stream_));
    CU(MemcpyDtoHAsync(to, device_, size, stream_));
    CU(StreamSynchronize(stream_));
  }

private:
  bool has_gpu_;
  cu::DevicePointer device_ = 0;
  cu::Stream stream_ = nullptr;
  std::vector<char> stand_in_;
};

void print_statistics(const pinned_pool_t *pool) {
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  check(pinned_pool_stats(pool, &stats));
  auto row = [](const char *name, uint64_t bytes) { std::printf("  %-12s %8.1f MiB\n", name, double(bytes) / MiB); };
  row("served", stats.served_bytes);
  row("peak in use", stats.peak_in_use_bytes);
  row("held", stats.held_bytes);
  row("  in use", stats.in_use_bytes);
  row("  cached", stats.cached_bytes);
  row("  pageable", stats.pageable_bytes);
  std::printf("  %" PRIu64 " hits and %" PRIu64 " misses, with %.1f ms spent pinning\n", stats.hits, stats.misses,
              double(stats.driver_ns) / 1e6);
}

} // namespace

int main() {
  Link link;
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  config.name = "demo";
  config.max_bytes = 256 * MiB;
  pinned_pool_t *pool = nullptr;
  check(pinned_pool_create(&config, &pool));

  // With no GPU the buffers stay small, since an ordinary user may lock only a few MiB.
  const size_t steps = 200, sizes = link.has_gpu() ? 17 : 13;
  for (size_t step = 0; step < steps; step++) {
    const size_t size = (size_t{256} << step % sizes) - step % 7;
    void *up = nullptr, *down = nullptr;
    check(pinned_pool_acquire(pool, size, &up));
    check(pinned_pool_acquire(pool, size, &down));
    for (size_t i = 0; i < size; i++) static_cast<uint8_t *>(up)[i] = pattern(step, i);
    link.round_trip(down, up, size);
    for (size_t i = 0; i < size; i++) {
      if (static_cast<uint8_t *>(down)[i] == pattern(step, i)) continue;
      std::fprintf(stderr, "step %zu: byte %zu is wrong\n", step, i);
      return 1;
    }
    check(pinned_pool_release(pool, up));
    check(pinned_pool_release(pool, down));
  }

  std::printf("%zu round trips, every byte right. pinned %s reports:\n", steps, pinned_version_string());
  print_statistics(pool);
  check(pinned_pool_destroy(pool));

  if (link.has_gpu()) return show_copies(), 0;
  std::puts("With a GPU, this also shows a copier moving pageable memory, a file and scattered blocks.");
}
