// Part of pinned/torch.hpp: a pool's statistics in PyTorch's terms. docs/python.md says what each one means.
// SPDX-License-Identifier: MIT OR Apache-2.0
#pragma once

#include "pool.hpp"
#include "version.hpp"

#include <ATen/core/CachingHostAllocator.h>
#include <algorithm>
#include <atomic>
#include <mutex>
#include <pinned.h>

namespace pinned::pytorch::detail {

// A pool reports levels, and counters that never restart. PyTorch's totals restart, so they are summed from the changes
// between readings.
class Statistics {
public:
  // `replaced` counts too. It has the tensors that were pinned before, and those of host pools.
  Statistics(const Pool &pool, at::HostAllocator &replaced) : pool_(pool), replaced_(replaced) {
    const at::HostStats old = replaced.get_stats();
    totals_.allocations = old.allocations, totals_.allocated_bytes = old.allocated_bytes;
    totals_.bucket_allocation = old.bucket_allocation;
  }

  // The pool has no peak of its count of blocks, so one is kept here.
  void count_allocation() {
    const int64_t live = live_.fetch_add(1, std::memory_order_relaxed) + 1;
    int64_t peak = peak_live_.load(std::memory_order_relaxed);
    while (live > peak && !peak_live_.compare_exchange_weak(peak, live, std::memory_order_relaxed)) {
    }
  }

  void count_free() { live_.fetch_sub(1, std::memory_order_relaxed); }

  at::HostStats read() {
    const std::lock_guard lock(mutex_);
    const at::HostStats old = update(totals_.host_alloc_time);
    at::HostStats sum = totals_;
    sum.num_host_alloc += old.num_host_alloc, sum.num_host_free += old.num_host_free;
    add(sum.host_alloc_time, old.host_alloc_time), add(sum.host_free_time, old.host_free_time);
    // An older PyTorch may not lower its active figures at a free.
    if (PINNED_TORCH_HAS_HOST_POOLS)
      add(sum.active_requests, old.active_requests), add(sum.active_bytes, old.active_bytes);
    return sum;
  }

  // Reads after memory was freed, so that the driver's time since the last reading counts as freeing.
  void read_after_trim() {
    const std::lock_guard lock(mutex_);
    update(totals_.host_free_time);
  }

  void reset_accumulated() {
    const std::lock_guard lock(mutex_);
    update(totals_.host_alloc_time);
    for_each([](auto &figure) { figure.reset_accumulated(); });
    totals_.num_host_alloc = totals_.num_host_free = 0;
    replaced_.reset_accumulated_stats();
  }

  void reset_peaks() {
    const std::lock_guard lock(mutex_);
    update(totals_.host_alloc_time);
    if (pinned_pool_t *pool = pool_.if_made()) pinned_pool_reset_peaks(pool);
    peak_live_ = live_.load();
    last_.peak_held_bytes = last_.held_bytes;
    replaced_.reset_peak_stats();
    for_each([](auto &figure) { figure.reset_peak(); });
  }

private:
  template <class Work> void for_each(const Work &work) {
    work(totals_.active_requests), work(totals_.active_bytes), work(totals_.allocations), work(totals_.allocated_bytes);
    work(totals_.host_alloc_time), work(totals_.host_free_time);
  }

  static void add(at::Stat &sum, const at::Stat &part) {
    sum.current += part.current, sum.peak += part.peak, sum.allocated += part.allocated, sum.freed += part.freed;
  }

  static void add(at::DurationStat &sum, const at::DurationStat &part) {
    sum.total += part.total, sum.count += part.count;
  }

  // Moves a figure to `level`. It is known to have reached `peak`, and to have been raised by `added` on the way.
  static void follow(at::Stat &figure, int64_t level, int64_t peak, int64_t added) {
    const int64_t highest = peak > figure.peak ? std::max(peak, level) : level;
    const int64_t rise = std::max(added, highest - figure.current);
    figure.allocated += rise;
    figure.freed += figure.current + rise - level;
    figure.current = level;
    figure.peak = std::max(figure.peak, highest);
  }

  // Returns the statistics of the replaced allocator.
  at::HostStats update(at::DurationStat &time) {
    pinned_stats_t now = PINNED_INIT(pinned_stats_t);
    if (pinned_pool_t *pool = pool_.if_made()) Pool::check(pinned_pool_stats(pool, &now));
    at::HostStats old = replaced_.get_stats();
    const int64_t grown = now.misses - last_.misses;
    const int64_t old_bytes = old.allocated_bytes.current;
    follow(totals_.active_requests, now.in_use_blocks, peak_live_, now.hits - last_.hits + grown);
    follow(totals_.active_bytes, now.held_bytes - now.cached_bytes, now.peak_in_use_bytes,
           now.served_bytes - last_.served_bytes);
    follow(totals_.allocations, now.in_use_blocks + now.free_blocks + old.allocations.current, peak_live_, 0);
    // The pool's highest level since the last reading. An older peak did not coincide with what host pools hold now.
    const uint64_t highest = now.peak_held_bytes > last_.peak_held_bytes ? now.peak_held_bytes : now.held_bytes;
    follow(totals_.allocated_bytes, now.held_bytes + old_bytes, highest + old_bytes, 0);
    const int64_t shrunk = now.held_bytes < std::max(highest, last_.held_bytes);
    totals_.num_host_alloc += grown, totals_.host_alloc_time.count += grown;
    totals_.num_host_free += shrunk, totals_.host_free_time.count += shrunk;
    time.total += now.driver_ns / 1000 - last_.driver_ns / 1000;
    last_ = now;
    return old;
  }

  const Pool &pool_;
  at::HostAllocator &replaced_;
  std::mutex mutex_;
  at::HostStats totals_;
  pinned_stats_t last_ = PINNED_INIT(pinned_stats_t);
  alignas(64) std::atomic<int64_t> live_{0};
  std::atomic<int64_t> peak_live_{0};
};

} // namespace pinned::pytorch::detail
