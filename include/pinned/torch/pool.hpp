// Part of pinned/torch.hpp: the pool behind PyTorch's pinned tensors.
// SPDX-License-Identifier: MIT OR Apache-2.0
#pragma once

#include <atomic>
#include <c10/util/Exception.h>
#include <chrono>
#include <cstring>
#include <mutex>
#include <pinned.h>
#include <string>
#include <utility>
#include <vector>

namespace pinned::pytorch::detail {

// It is created at the first request. By then the program has chosen its GPU, and until then it may fork and use CUDA.
class Pool {
public:
  explicit Pool(const pinned_pool_config_t &config) : config_(config), name_(config.name ? config.name : "torch") {
    TORCH_CHECK_VALUE(config.struct_size == sizeof config,
                      "pinned: start the configuration from {} or PINNED_INIT(pinned_pool_config_t)");
    config_.name = nullptr;
  }

  bool has_config_of(const Pool &other) const {
    return name_ == other.name_ && std::memcmp(&config_, &other.config_, sizeof config_) == 0;
  }

  pinned_pool_t *if_made() const { return pool_.load(std::memory_order_acquire); }

  pinned_pool_t *get() {
    if (pinned_pool_t *pool = if_made()) return pool;
    const std::lock_guard lock(mutex_);
    pinned_pool_t *pool = if_made();
    if (pool) return pool;
    pinned_pool_config_t config = config_;
    config.name = name_.c_str();
    // A DataLoader's forked workers read pinned tensors, and extensions treat them as cudaHostAlloc's memory.
    config.flags |= PINNED_INHERIT | PINNED_REQUIRE_CUDA | PINNED_DEVICE_MAP;
    check(pinned_pool_create(&config, &pool));
    pool_.store(pool, std::memory_order_release);
    return pool;
  }

  // `may_return` is asked at the limit whether blocks of freed tensors, which the pool counts as in use, will come
  // back.
  template <class Question> void *acquire(size_t size, const Question &may_return) {
    void *block = nullptr;
    pinned_status_t status = pinned_pool_acquire(get(), size, &block);
    if (is_shortage(status)) status = acquire_at_limit(size, may_return, &block);
    check(status);
    return block;
  }

  // Returns NULL at the limit, and after any other failure.
  void *try_acquire(size_t size) {
    void *block = nullptr;
    return pinned_pool_acquire(get(), size, &block) == PINNED_OK ? block : nullptr;
  }

  std::vector<pinned_descriptor_t> regions() const {
    std::vector<pinned_descriptor_t> found;
    pinned_pool_t *const pool = if_made();
    if (!pool) return found;
    size_t count = 0;
    do {
      found.resize(count);
      check(pinned_pool_regions(pool, found.data(), found.size(), &count));
    } while (count > found.size());
    found.resize(count);
    return found;
  }

  static void check(pinned_status_t status) {
    if (status == PINNED_OK) return;
    TORCH_CHECK_WITH(OutOfMemoryError, !is_shortage(status) && status != PINNED_ERR_TOO_LARGE,
                     "pinned: out of pinned host memory: ", pinned_last_error());
    TORCH_CHECK(false, "pinned: ", pinned_last_error());
  }

private:
  static bool is_shortage(pinned_status_t status) {
    return status == PINNED_ERR_EXHAUSTED || status == PINNED_ERR_TIMEOUT || status == PINNED_ERR_OUT_OF_MEMORY;
  }

  // A CPU that runs ahead of the GPU is slowed down, not failed. Live tensors are not waited for: they may be the
  // caller's own.
  template <class Question> pinned_status_t acquire_at_limit(size_t size, const Question &may_return, void **block) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    pinned_acquire_options_t briefly = PINNED_INIT(pinned_acquire_options_t);
    briefly.timeout_us = 20'000;
    pinned_stats_t now = PINNED_INIT(pinned_stats_t);
    const auto expects_memory = [&] {
      const bool outside = may_return();
      check(pinned_pool_stats(get(), &now));
      return outside || now.pending_bytes > now.graph_bytes;
    };
    // Checks before and after each wait, during which the GPU may finish, or another thread may free a tensor.
    bool before, after = expects_memory();
    pinned_status_t status;
    do {
      status = pinned_pool_acquire_with(get(), size, &briefly, block);
      if (!is_shortage(status)) return status;
      before = std::exchange(after, expects_memory());
    } while (status == PINNED_ERR_TIMEOUT && (before || after) && std::chrono::steady_clock::now() < deadline);
    // Idle registered memory makes room for a larger block only through a trim, which WAITS for running kernels.
    if (!now.limit_bytes || size <= now.limit_bytes - (now.held_bytes - now.cached_bytes))
      check(pinned_pool_trim(get(), 0, nullptr));
    return pinned_pool_acquire(get(), size, block);
  }

  pinned_pool_config_t config_;
  const std::string name_;
  std::mutex mutex_;
  std::atomic<pinned_pool_t *> pool_{nullptr};
};

} // namespace pinned::pytorch::detail
