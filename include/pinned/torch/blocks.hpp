// Part of pinned/torch.hpp: the blocks that tensors have, and the streams that each must wait for when it is freed.
// SPDX-License-Identifier: MIT OR Apache-2.0
#pragma once

#include "streams.hpp"

#include <unordered_map>

namespace pinned::pytorch::detail {

using Streams = std::vector<Stream>;

// What is known of a block while a tensor has it.
struct Block {
  Block(size_t size, size_t capacity, PoolId graph_pool, bool is_traced)
      : size(size), capacity(capacity), graph_pool(graph_pool), is_traced(is_traced) {}

  size_t size, capacity;
  // The pool of the capture that allocated it.
  PoolId graph_pool;
  // Whether it is in the memory history.
  bool is_traced;
  // Whether PyTorch has named any stream for it. `streams` lacks those that were capturing.
  bool was_copied = false;
  Streams streams;
};

// PyTorch may name a stream before it queues the work, so an event is recorded only when the block is freed. The status
// of a recording is ignored: if it fails, the library quarantines the block.
class Blocks {
public:
  Captures captures;

  // Takes the arguments of Block's constructor.
  template <class... Arguments> void add(void *block, Arguments... state) {
    Shard &shard = shard_of(block);
    const std::lock_guard lock(shard.mutex);
    shard.blocks.try_emplace(block, state...);
  }

  // Returns false if none of these blocks starts at `block`.
  bool use(void *block, Stream stream) {
    if (!with_state(block, [](Block &state) { state.was_copied = true; })) return false;
    if (stream.is_local()) pinned_record_use(block, stream.handle);
    if (tie_to_graph(block, stream)) return true;
    return with_state(block, [&](Block &state) {
      Streams &streams = state.streams;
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

  // Returns the node of the map, which saves moving the block's state.
  std::unordered_map<void *, Block>::node_type remove(void *block) {
    Shard &shard = shard_of(block);
    const std::lock_guard lock(shard.mutex);
    return shard.blocks.extract(block);
  }

  // Gives a block that was removed to the library, to be reused after what is queued on `streams`.
  void release(void *block, Streams &&streams) {
    if (streams.empty())
      pinned_free(block);
    else
      release_or_hold({block, std::move(streams)});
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

  template <class Work> void for_each(const Work &work) {
    for (Shard &shard : shards_) {
      const std::lock_guard lock(shard.mutex);
      for (const auto &[block, state] : shard.blocks) work(block, state);
    }
  }

private:
  struct Freed {
    void *block;
    Streams streams;
  };
  struct alignas(64) Shard {
    std::mutex mutex;
    std::unordered_map<void *, Block> blocks;
  };
  static constexpr int shard_bits = 8;

  // Blocks are aligned, so the multiplication brings the bits in which they differ to the top.
  Shard &shard_of(void *block) {
    return shards_[reinterpret_cast<uintptr_t>(block) * 0x9E3779B97F4A7C15 >> (64 - shard_bits)];
  }

  template <class Work> bool with_state(void *block, const Work &work) {
    Shard &shard = shard_of(block);
    const std::lock_guard lock(shard.mutex);
    const auto found = shard.blocks.find(block);
    if (found != shard.blocks.end()) work(found->second);
    return found != shard.blocks.end();
  }

  void release_or_hold(Freed freed) {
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
