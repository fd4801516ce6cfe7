// The allocators, behind one shape. It is used through templates, so that none pays for a virtual call.
#pragma once

#include "measure.hpp"

#include <functional>
#include <pinned.h>

inline void check(pinned_status_t status) {
  if (status == PINNED_OK) return;
  std::fprintf(stderr, "%s: %s\n", pinned_status_name(status), pinned_last_error());
  std::_Exit(1);
}

struct RawBlocks {
  using Block = void *;
  static void *address(Block block) { return block; }
};

class PinnedPool : public RawBlocks {
public:
  PinnedPool() : PinnedPool([](pinned_pool_config_t &) {}) {}
  explicit PinnedPool(const std::function<void(pinned_pool_config_t &)> &configure) {
    pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
    configure(config);
    check(pinned_pool_create(&config, &pool_));
  }
  ~PinnedPool() { check(pinned_pool_destroy(pool_)); }
  Block get(size_t size) {
    void *block;
    check(pinned_pool_acquire(pool_, size, &block));
    return block;
  }
  void put(Block block) { check(pinned_pool_release(pool_, block)); }
  Block get(size_t size, cu::Stream) { return get(size); }
  void put(Block block, cu::Stream stream) { check(pinned_pool_release_after(pool_, block, stream)); }
  void put_many(Block *blocks, size_t count, cu::Stream stream) {
    check(pinned_free_many_after(blocks, count, stream));
  }
  Block get_waiting(size_t size) {
    pinned_acquire_options_t options = PINNED_INIT(pinned_acquire_options_t);
    options.timeout_us = PINNED_WAIT_FOREVER;
    void *block;
    check(pinned_pool_acquire_with(pool_, size, &options, &block));
    return block;
  }
  void reserve(size_t bytes) { check(pinned_pool_reserve(pool_, bytes)); }
  void trim() { check(pinned_pool_trim(pool_, 0, nullptr)); }
  size_t peak_held() { return stats().peak_held_bytes; }
  pinned_stats_t stats() {
    pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
    check(pinned_pool_stats(pool_, &stats));
    return stats;
  }

private:
  pinned_pool_t *pool_ = nullptr;
};

// What the adapters make.
struct DeviceMapPool : PinnedPool {
  DeviceMapPool() : PinnedPool([](auto &it) { it.flags = PINNED_DEVICE_MAP | PINNED_INHERIT; }) {}
};

struct SparePool : PinnedPool {
  SparePool() : PinnedPool([](auto &it) { it.spare_bytes = 64 * MiB; }) {}
};

struct PinnedAlloc : RawBlocks {
  Block get(size_t size) {
    void *block;
    check(pinned_alloc(size, 0, &block));
    return block;
  }
  void put(Block block) { check(pinned_free(block)); }
  Block get(size_t size, cu::Stream) { return get(size); }
  void put(Block block, cu::Stream stream) { check(pinned_free_after(block, stream)); }
  void trim() { check(pinned_trim(0, nullptr)); }
};

// It starts with nothing cached.
struct ColdPinnedAlloc : PinnedAlloc {
  ColdPinnedAlloc() { trim(); }
  // Only a call that waits gives its memory back, so what it holds at the end is its peak.
  size_t peak_held() {
    pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
    check(pinned_stats(&stats));
    return stats.held_bytes;
  }
};

struct HostAlloc : RawBlocks {
  Block get(size_t size) {
    void *block;
    CU(MemHostAlloc(&block, size, 0));
    return block;
  }
  void put(Block block) { CU(MemFreeHost(block)); }
  void trim() {}
};

namespace cu {
CU_DECLARE(MemPoolCreate, , Handle *, const void *)
CU_DECLARE(MemPoolDestroy, , Handle)
CU_DECLARE(MemPoolSetAccess, , Handle, const void *, size_t)
CU_DECLARE(MemPoolSetAttribute, , Handle, int, void *)
CU_DECLARE(MemPoolGetAttribute, , Handle, int, void *)
CU_DECLARE(MemPoolTrimTo, , Handle, size_t)
CU_DECLARE(MemAllocFromPoolAsync, , void **, size_t, Handle, Stream)
CU_DECLARE(MemFreeAsync, , void *, Stream)
} // namespace cu

// The driver's own pool of host memory, set never to shrink. It orders everything on a stream: one for each thread.
class DriverPool : public RawBlocks {
public:
  DriverPool() {
    constexpr int pinned = 1, on_device = 1, on_host_node = 3, read_write = 3, release_threshold = 4;
    alignas(8) const int properties[22] = {pinned, 0, on_host_node, 0}, access[] = {on_device, 0, read_write};
    uint64_t everything = UINT64_MAX;
    CU(MemPoolCreate(&pool_, properties));
    CU(MemPoolSetAccess(pool_, access, 1));
    CU(MemPoolSetAttribute(pool_, release_threshold, &everything));
  }
  ~DriverPool() {
    trim();
    CU(MemPoolDestroy(pool_));
  }
  Block get(size_t size, cu::Stream stream = own_stream()) {
    void *block;
    CU(MemAllocFromPoolAsync(&block, size, pool_, stream));
    return block;
  }
  void put(Block block, cu::Stream stream = own_stream()) { CU(MemFreeAsync(block, stream)); }
  void trim() {
    CU(StreamSynchronize(own_stream()));
    CU(MemPoolTrimTo(pool_, 0));
  }
  size_t peak_held() {
    constexpr int reserved_high = 6;
    uint64_t bytes = 0;
    CU(MemPoolGetAttribute(pool_, reserved_high, &bytes));
    return bytes;
  }

private:
  static cu::Stream own_stream() {
    thread_local Stream stream;
    return stream;
  }
  cu::Handle pool_ = nullptr;
};
