// A copier, and GPU memory that a test can look into.
#pragma once

#include "gpu.hpp"

namespace cu {
CU_DECLARE(MemAllocManaged, , char **, size_t, unsigned)
} // namespace cu

class Copier {
public:
  explicit Copier(const Configure<pinned_copier_config_t> &configure = [](pinned_copier_config_t &) {}) {
    CHECK(cu::use_gpu());
    pinned_copier_config_t config = PINNED_INIT(pinned_copier_config_t);
    config.threads = 3;
    configure(config);
    OK(pinned_copier_create(&config, &copier_));
  }
  Copier(const Copier &) = delete;
  ~Copier() { OK(pinned_copier_destroy(copier_)); }
  operator pinned_copier_t *() const { return copier_; }

  pinned_copier_stats_t stats() const {
    pinned_copier_stats_t stats = PINNED_INIT(pinned_copier_stats_t);
    OK(pinned_copier_stats(copier_, &stats));
    CHECK_LE(stats.staging_in_use_bytes + stats.staging_quarantined_bytes, stats.peak_staging_bytes);
    CHECK_LE(stats.peak_staging_bytes, stats.staging_bytes);
    return stats;
  }
  uint64_t bytes_copied() const {
    const pinned_copier_stats_t it = stats();
    return it.direct_bytes + it.batched_bytes + it.gathered_bytes + it.staged_bytes + it.pageable_bytes;
  }

private:
  pinned_copier_t *copier_ = nullptr;
};

using Bytes = std::vector<char>;

inline char *on_gpu(const Lane &lane) { return reinterpret_cast<char *>(lane.buffer); }

inline Bytes pattern_of(size_t size, uint64_t seed) {
  Bytes bytes(size);
  return fill(bytes.data(), size, seed), bytes;
}

inline char *managed_memory(size_t size) {
  constexpr unsigned attach_global = 1;
  char *memory = nullptr;
  CU(MemAllocManaged(&memory, size, attach_global));
  return memory;
}

inline char *device_alloc(size_t size, int gpu = 0) {
  pinned_device_buffer_t buffer = PINNED_INIT(pinned_device_buffer_t);
  OK(pinned_device_alloc(gpu, size, &buffer));
  CHECK(buffer.size == size && buffer.gpu == gpu && (buffer.ptr == nullptr) == (size == 0) &&
        size_t(buffer.ptr) % 256 == 0);
  return static_cast<char *>(buffer.ptr);
}

inline pinned_stats_t device_stats(int gpu = 0) {
  pinned_stats_t it = PINNED_INIT(pinned_stats_t);
  OK(pinned_device_stats(gpu, &it));
  CHECK_EQ(it.held_bytes, it.in_use_bytes + it.cached_bytes + it.pending_bytes + it.quarantined_bytes);
  return it;
}

// Returns the executable graph of what `body` queues on the lane.
inline cu::Handle capture(const Lane &lane, const std::function<void()> &body) {
  cu::Handle graph = nullptr, executable = nullptr;
  CU(StreamBeginCapture(lane.stream, cu::global_mode));
  body();
  CU(StreamEndCapture(lane.stream, &graph));
  CU(GraphInstantiateWithFlags(&executable, graph, 0));
  return CU(GraphDestroy(graph)), executable;
}

// Both go by the driver alone, and wait for the lane.
inline Bytes read_gpu(const Lane &lane, const void *device, size_t size) {
  Bytes bytes(size);
  CU(MemcpyDtoHAsync(bytes.data(), cu::DevicePointer(device), size, lane.stream));
  return CU(StreamSynchronize(lane.stream)), bytes;
}

inline void write_gpu(const Lane &lane, const Bytes &bytes) {
  lane.upload(bytes.data(), bytes.size());
  CU(StreamSynchronize(lane.stream));
}

// Holds a lane up, with all of a copier's staging queued on it.
inline void take_all_staging(const Copier &copier, Lane &hog) {
  FILE *zeroes = std::fopen("/dev/zero", "r");
  hog.hold_up();
  while (copier.stats().staging_in_use_bytes < copier.stats().staging_bytes)
    OK(pinned_upload_file(copier, on_gpu(hog), fileno(zeroes), 0, 128 * KiB, hog));
  std::fclose(zeroes);
}
