// Serves PyTorch's pinned tensors from a pool. It needs the headers of PyTorch 2.11 or later, the C++ standard that
// they need, and no CUDA header.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
//   #include <pinned/torch.hpp>
//   pinned::pytorch::install();
//
// That call is the whole interface. docs/python.md says how the allocator behaves.
#pragma once

// First, so that its error comes before any that an old PyTorch causes.
#include "torch/version.hpp"

#include "torch/blocks.hpp"
#include "torch/delegating.hpp"
#include "torch/graph_pools.hpp"
#include "torch/pool.hpp"
#include "torch/snapshot.hpp"
#include "torch/statistics.hpp"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <memory>
#include <pthread.h>

namespace pinned::pytorch {
namespace detail {

// The only instance is never destroyed, since a static tensor may be freed after everything else.
class Allocator final : public Delegating {
public:
  static void install(const pinned_pool_config_t &config) {
    if (instance_) {
      TORCH_CHECK(instance_->pool_.has_config_of(Pool(config)),
                  "pinned is installed in PyTorch already, with other settings; give them to the first call");
      return;
    }
    TORCH_CHECK(at::getHostAllocator(at::kCUDA),
                "pinned: this program has no CUDA part of PyTorch; link libtorch_cuda, of a CUDA build");
    std::unique_ptr<Allocator> made(new Allocator(config));
    TORCH_CHECK(pthread_atfork(nullptr, nullptr, [] { forked_ = used_ || readers_; }) == 0,
                "pinned: pthread_atfork failed");
    if (config.initial_bytes || config.initial_blocks) enter(), made->pool_.get();
    instance_ = made.get();
    // PyTorch's own has priority 0.
    at::setHostAllocator(at::kCUDA, instance_, 1);
    if (at::getHostAllocator(at::kCUDA) != instance_) {
      instance_ = nullptr;
      pinned_pool_destroy(made->pool_.if_made());
      TORCH_CHECK(false, "pinned cannot be installed: PyTorch has a host allocator of a higher priority");
    }
    static_cast<void>(made.release());
  }

  at::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, nullptr, release, at::kCPU};
    enter();
    if (thread_is_routed()) return replaced_.allocate(size);
    blocks_.release_held();
    if (blocks_.captures.any_is_open() && current_stream_is_capturing()) return allocate_in_capture(size);
    return hand_out(acquire(size), size, size, no_pool);
  }

  at::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void *to, const void *from, size_t size) const override { default_copy_data(to, from, size); }

  // `context` is the block only if the storage is ours. An alias, such as one from from_blob, has just an address in
  // it.
  bool record_event(void *address, void *context, c10::Stream on) override {
    enter();
    const Stream stream = stream_of(on);
    if (blocks_.use(context, stream)) return true;
    pinned_info_t found = PINNED_INIT(pinned_info_t);
    const bool is_known = pinned_query(address, &found) == PINNED_OK;
    if (is_known && blocks_.use(found.base, stream)) return true;
    if (replaced_.record_event(address, context, on)) return true;
    if (!is_known) return false;
    // The program allocated this memory from the library directly, so its release does not pass through here. PyTorch's
    // copies are queued by now.
    if (stream.is_local()) pinned_record_use(address, stream.handle);
    const Visit visit(stream);
    pinned_record_use(address, stream.handle);
    return true;
  }

  void empty_cache() override {
    const Reading reading;
    statistics_.read();
    replaced_.empty_cache();
    if (pinned_pool_t *pool = pool_.if_made()) Pool::check(pinned_pool_trim(pool, 0, nullptr));
    statistics_.read_after_trim();
  }

  at::HostStats get_stats() override {
    const Reading reading;
    return statistics_.read();
  }

  void reset_accumulated_stats() override {
    const Reading reading;
    statistics_.reset_accumulated();
  }

  void reset_peak_stats() override {
    const Reading reading;
    statistics_.reset_peaks();
  }

#if PINNED_TORCH_HAS_HISTORY
  std::vector<Snapshot::Segment> get_segments() override {
    const Reading reading;
    Snapshot snapshot;
    blocks_.for_each([&](void *block, const Block &state) {
      snapshot.add_block(block, state.capacity, state.size, state.graph_pool);
    });
    graph_pools_.for_each(
        [&](const GraphPools::Spare &spare) { snapshot.add_block(spare.block, spare.capacity, 0, spare.pool); });
    for (const pinned_descriptor_t &region : pool_.regions()) snapshot.add_rest_of(region);
    return std::move(snapshot).joined_to(replaced_.get_segments());
  }
#endif

  // PyTorch calls these three before a capture, after it, and when the graph is destroyed. The allocator that we
  // replaced needs them too, for host pools, and for graphs that are older than us or share a pool with one that is.
  void begin_allocate_to_pool(c10::MempoolId_t id, std::function<bool(c10::Stream)> filter) override {
    enter();
    replaced_.begin_allocate_to_pool(id, filter);
    graph_pools_.add_graph(id);
    blocks_.captures.begin(id, current_stream(), std::move(filter));
  }

  void end_allocate_to_pool(c10::MempoolId_t id) override {
    blocks_.captures.end(id);
    blocks_.release_held();
    replaced_.end_allocate_to_pool(id);
  }

  void release_pool(c10::MempoolId_t id) override {
    // Without `used_` no graph was added, and taking the lock would not be safe beside a fork.
    if (used_ && !forked_) graph_pools_.remove_graph(id);
    replaced_.release_pool(id);
  }

private:
  explicit Allocator(const pinned_pool_config_t &config)
      : Delegating(*at::getHostAllocator(at::kCUDA)), pool_(config), statistics_(pool_, replaced_) {}

  void *acquire(size_t size) {
    return pool_.acquire(size, [this] { return held_blocks_may_return(); });
  }

  // The block is tied to the graph, whose kernels may use it without record_event.
  at::DataPtr allocate_in_capture(size_t size) {
    const PoolId pool = blocks_.captures.pool_of(current_torch_stream());
    const GraphPools::Spare found = spare_or_new(pool, size);
    Blocks::tie_to_graph(found.block, current_stream());
    return hand_out(found.block, size, found.capacity, pool);
  }

  GraphPools::Spare spare_or_new(PoolId pool, size_t size) {
    if (const auto spare = graph_pools_.take(pool, size)) return *spare;
    if (const size_t capacity = graph_pools_.capacity_for(pool, size); capacity > size)
      if (void *const block = pool_.try_acquire(capacity)) return {block, capacity, pool};
    return {acquire(size), size, pool};
  }

  at::DataPtr hand_out(void *block, size_t size, size_t capacity, PoolId graph_pool) {
    statistics_.count_allocation();
    at::DataPtr owned(block, block, release, at::kCPU);
    const bool is_traced = is_tracing();
    blocks_.add(block, size, capacity, graph_pool, is_traced);
    if (is_traced) trace_allocation(block, size);
    return owned;
  }

  void take_back(void *block) {
    statistics_.count_free();
    const auto entry = blocks_.remove(block);
    // Adding it failed, for lack of ordinary memory.
    if (!entry) return blocks_.release(block, {});
    Block &state = entry.mapped();
    // Before the release, after which another thread may trace the same address.
    if (state.is_traced) trace_free(block);
    // A captured copy reads or writes its block at every replay, so no other tensor may have that one.
    const bool is_spare = state.graph_pool != no_pool && !state.was_copied;
    if (is_spare && graph_pools_.keep({block, state.capacity, state.graph_pool})) return;
    blocks_.release(block, std::move(state.streams));
  }

  void release_what_is_unused() {
    blocks_.release_held();
    graph_pools_.release_unused();
  }

  static void refuse_if_forked() {
    TORCH_CHECK(!forked_, "pinned: this process was forked after its parent used pinned memory, and CUDA does not "
                          "survive that; pin in the parent, or start the child with the 'spawn' method");
  }

  // Called before any lock is taken. In a child that is forked later, the lock may stay locked forever.
  static void enter() {
    refuse_if_forked();
    if (!used_) used_ = true;
  }

  // Like `enter`, but only for one call: reading the statistics must not stop children forked later from using CUDA.
  struct Reading {
    Reading() {
      refuse_if_forked();
      ++readers_;
      instance_->release_what_is_unused();
    }
    Reading(const Reading &) = delete;
    ~Reading() { --readers_; }
  };

  // Releases the held blocks that it can. The others return when a capture ends, which the capturing thread itself
  // cannot wait for.
  bool held_blocks_may_return() {
    release_what_is_unused();
    if (!blocks_.holds_any()) return false;
    const Stream stream = current_stream();
    return !stream.handle || Visit(stream).state() == Visit::running;
  }

  static void release(void *block) {
    if (block && !forked_) instance_->take_back(block);
  }

  static Stream stream_of(c10::Stream stream) {
    TORCH_CHECK_VALUE(stream.device_type() == at::kCUDA, "pinned: ", stream, " is not a CUDA stream");
    const c10::DeviceIndex gpu = stream.device().has_index() ? stream.device_index() : cuda().getDevice().index();
    return {static_cast<pinned_stream_t>(stream.native_handle()), static_cast<uint8_t>(gpu)};
  }

  static const c10::impl::DeviceGuardImplInterface &cuda() { return *c10::impl::getDeviceGuardImpl(at::kCUDA); }
  static c10::Stream current_torch_stream() { return cuda().getStream(cuda().getDevice()); }
  static Stream current_stream() { return stream_of(current_torch_stream()); }

  static bool current_stream_is_capturing() {
    const Stream stream = current_stream();
    return stream.handle && Visit(stream).state() == Visit::capturing;
  }

  static inline Allocator *instance_ = nullptr;
  static inline std::atomic<bool> used_{false}, forked_{false};
  static inline std::atomic<int> readers_{0};
  Pool pool_;
  Statistics statistics_;
  Blocks blocks_;
  GraphPools graph_pools_;
};

} // namespace detail

// From now on PyTorch's pinned memory comes from a pool with this configuration. Tensors that were pinned before stay
// valid. Call it before other threads use PyTorch, since at::setHostAllocator is not thread-safe.
//
// The pool is created, and its configuration checked, at the first allocation, or now if it has initial memory. A
// second call with the same configuration does nothing. Errors are c10::Error, and a lack of memory is
// c10::OutOfMemoryError.
inline void install(pinned_pool_config_t config = {}) {
  if (config.struct_size == 0) config.struct_size = sizeof config;
  detail::Allocator::install(config);
}

} // namespace pinned::pytorch
