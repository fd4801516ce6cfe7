// Part of pinned/torch.hpp: the blocks that tensors have, and the streams that each must wait for when it is freed.
// SPDX-License-Identifier: MIT OR Apache-2.0
#pragma once

#include "streams.hpp"

#include <unordered_map>

namespace pinned::pytorch::detail {

// PyTorch may name a stream before it queues the work, so an event is recorded only when the block is freed. The status
// of a recording is ignored: if it fails, the library quarantines the block.
class Blocks {
public:
  Captures captures;

  void add(void *block) {
    Shard &shard = shard_of(block);
    const std::lock_guard lock(shard.mutex);
    shard.blocks.try_emplace(block);
  }

  // Returns false if none of these blocks starts at `block`.
  bool use(void *block, Stream stream) {
    if (!with_streams(block, [](Streams &) {})) return false;
    if (stream.is_local()) pinned_record_use(block, stream.handle);
    if (tie_to_graph(block, stream)) return true;
    return with_streams(block, [&](Streams &streams) {
      if (std::find(streams.begin(), streams.end(), stream) == streams.end()) streams.push_back(stream);
    });
  }

  // Makes the block last as long as the graph that `stream` is capturing, if there is one. That cannot be done later.
  static bool tie_to_graph(void *block, Stream stream) {
    const Visit visit(stream);
    if (visit.state() != Visit::capturing) return false;
    pinned_record_use(block, stream.handle);
    return true;
  }

  void release(void *block) {
    Freed freed{block, {}};
    {
      Shard &shard = shard_of(block);
      const std::lock_guard lock(shard.mutex);
      if (auto entry = shard.blocks.extract(block)) freed.streams = std::move(entry.mapped());
    }
    release_or_hold(std::move(freed));
  }

  // Tries again to release the blocks that were freed while no event could be recorded on one of their streams.
  void release_held() {
    if (!holds_any_ || captures.any_is_open()) return;
    std::vector<Freed> held;
    {
      const std::lock_guard lock(held_mutex_);
      held.swap(held_);
      holds_any_ = false;
    }
    for (Freed &freed : held) release_or_hold(std::move(freed));
  }

  bool holds_any() const { return holds_any_; }

private:
  using Streams = std::vector<Stream>;
  struct Freed {
    void *block;
    Streams streams;
  };
  struct alignas(64) Shard {
    std::mutex mutex;
    std::unordered_map<void *, Streams> blocks;
  };
  static constexpr int shard_bits = 8;

  // Blocks are aligned, so the multiplication brings the bits in which they differ to the top.
  Shard &shard_of(void *block) {
    return shards_[reinterpret_cast<uintptr_t>(block) * 0x9E3779B97F4A7C15 >> (64 - shard_bits)];
  }

  template <class Work> bool with_streams(void *block, const Work &work) {
    Shard &shard = shard_of(block);
    const std::lock_guard lock(shard.mutex);
    const auto found = shard.blocks.find(block);
    if (found != shard.blocks.end()) work(found->second);
    return found != shard.blocks.end();
  }

  void release_or_hold(Freed freed) {
    if (freed.streams.empty()) pinned_free(freed.block);
    // An event on a capturing stream would not cover the work that was queued before the capture.
    const auto record_last = [&] {
      const Stream stream = freed.streams.back();
      const Visit visit(stream);
      if (visit.state() != Visit::running) return false;
      if (freed.streams.size() > 1)
        pinned_record_use(freed.block, stream.handle);
      else
        pinned_free_after(freed.block, stream.handle);
      return true;
    };
    // The default stream can never join a capture.
    while (!freed.streams.empty() && (freed.streams.back().handle ? captures.between(record_last) : record_last()))
      freed.streams.pop_back();
    if (freed.streams.empty()) return;
    const std::lock_guard lock(held_mutex_);
    held_.push_back(std::move(freed));
    holds_any_ = true;
  }

  Shard shards_[1 << shard_bits];
  std::mutex held_mutex_;
  std::vector<Freed> held_;
  std::atomic<bool> holds_any_{false};
};

} // namespace pinned::pytorch::detail
