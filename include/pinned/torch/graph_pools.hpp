// Part of pinned/torch.hpp: the temporaries of captures, which later tensors of the same graph pool reuse.
// SPDX-License-Identifier: MIT OR Apache-2.0
#pragma once

#include "streams.hpp"

#include <map>
#include <optional>

namespace pinned::pytorch::detail {

// A spare is a block that a capture allocated, and that was freed without any copy having used it. It is tied to each
// graph that had it, so giving it to the library is safe at any time. Keeping it here only lets captures reuse it.
class GraphPools {
public:
  struct Spare {
    void *block;
    size_t capacity;
    PoolId pool;
  };

  void add_graph(PoolId pool) {
    const std::lock_guard lock(mutex_);
    ++graph_counts_[pool];
  }

  // PyTorch also releases pools that are not here: host pools, and those of graphs that are older than the adapter.
  void remove_graph(PoolId pool) {
    const std::lock_guard lock(mutex_);
    const auto count = graph_counts_.find(pool);
    if (count == graph_counts_.end() || --count->second > 0) return;
    graph_counts_.erase(count);
    auto spare = spares_.lower_bound({pool, 0});
    while (spare != spares_.end() && spare->second.pool == pool) spare = release(spare);
  }

  // Returns false if the pool has no graph left.
  bool keep(Spare spare) {
    const std::lock_guard lock(mutex_);
    if (graph_counts_.count(spare.pool) == 0) return false;
    spares_.insert({{spare.pool, spare.capacity}, spare});
    return true;
  }

  // Takes the smallest spare that fits. A much larger one is left, since a copy would use it up.
  std::optional<Spare> take(PoolId pool, size_t size) {
    const std::lock_guard lock(mutex_);
    const auto found = spares_.lower_bound({pool, size});
    if (found == spares_.end() || found->second.pool != pool || found->second.capacity / 2 > size) return {};
    return spares_.extract(found).mapped();
  }

  // The size for a new block. A spare that is a little too small shows that the temporaries are growing, and the next
  // power of two then keeps each of them from leaving a spare of its own.
  size_t capacity_for(PoolId pool, size_t size) {
    const std::lock_guard lock(mutex_);
    if (spares_.lower_bound({pool, size / 2}) == spares_.lower_bound({pool, size})) return size;
    size_t capacity = 1;
    while (capacity < size) capacity *= 2;
    return capacity;
  }

  // Releases the spares whose graphs are all gone. PyTorch may never release the pool of a capture that failed.
  void release_unused() {
    const std::lock_guard lock(mutex_);
    for (auto spare = spares_.begin(); spare != spares_.end();)
      spare = pinned_wait(spare->second.block, 0) == PINNED_OK ? release(spare) : std::next(spare);
  }

  template <class Work> void for_each(const Work &work) {
    const std::lock_guard lock(mutex_);
    for (const auto &entry : spares_) work(entry.second);
  }

private:
  using Spares = std::multimap<std::pair<PoolId, size_t>, Spare>;

  Spares::iterator release(Spares::iterator spare) {
    pinned_free(spare->second.block);
    return spares_.erase(spare);
  }

  std::mutex mutex_;
  std::map<PoolId, size_t> graph_counts_;
  Spares spares_;
};

} // namespace pinned::pytorch::detail
