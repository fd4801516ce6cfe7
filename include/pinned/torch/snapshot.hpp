// Part of pinned/torch.hpp: a pool's memory as the segments of PyTorch's memory snapshot.
// SPDX-License-Identifier: MIT OR Apache-2.0
#pragma once

#include "version.hpp"

#if PINNED_TORCH_HAS_HISTORY

#include "pool.hpp"
#include "streams.hpp"

#include <ATen/core/CachingHostAllocator.h>
#include <map>

namespace pinned::pytorch::detail {

// A host segment has no parts, so each block is one, and so is each range between blocks.
class Snapshot {
public:
  using Segment = c10::CachingDeviceAllocator::HostSegmentInfo;

  // `size` is that of the block's tensor, or 0 if it has none.
  void add_block(void *block, size_t capacity, size_t size, PoolId pool) {
    constexpr size_t least_alignment = 256;
    const size_t rounded = (capacity + least_alignment - 1) / least_alignment * least_alignment;
    Segment &segment = add(reinterpret_cast<size_t>(block), rounded);
    segment.allocated = segment.active = size > 0;
    segment.owner_private_pool_id = pool;
    set_requested_size(segment, size, 0);
  }

  // Adds the parts of a region that no block covers, so call it after `add_block`.
  void add_rest_of(const pinned_descriptor_t &region) {
    size_t start = region.address;
    const size_t end = start + region.length;
    auto next = segments_.lower_bound(start);
    // A block of mapped memory may reach over from the region before.
    if (next != segments_.begin()) start = std::max(start, end_of(std::prev(next)->second));
    for (; next != segments_.end() && next->first < end; ++next) {
      if (start < next->first) add(start, next->first - start);
      start = end_of(next->second);
    }
    if (start < end) add(start, end - start);
  }

  // Joins ours to the segments of the replaced allocator, which lists our traced tensors too, with their stacks.
  std::vector<Segment> joined_to(std::vector<Segment> others) && {
    std::vector<Segment> all;
    for (Segment &other : others) {
      if (const auto ours = segments_.find(other.address); ours == segments_.end())
        all.push_back(std::move(other));
      else if (ours->second.allocated)
        ours->second.context_when_allocated = std::move(other.context_when_allocated);
    }
    for (auto &entry : segments_) all.push_back(std::move(entry.second));
    return all;
  }

private:
  Segment &add(size_t address, size_t size) {
    Segment &segment = segments_[address];
    segment.address = address;
    segment.size = size;
    return segment;
  }

  static size_t end_of(const Segment &segment) { return segment.address + segment.size; }

  // The field is new in PyTorch 2.16.
  template <class Info>
  static auto set_requested_size(Info &segment, size_t size, int) -> decltype(void(segment.requested_size)) {
    segment.requested_size = size;
  }
  static void set_requested_size(Segment &, size_t, long) {}

  std::map<size_t, Segment> segments_;
};

} // namespace pinned::pytorch::detail

#endif
