// Serves PyTorch's pinned tensors from a pool. It needs PyTorch 2.11's headers and C++17, and no CUDA header.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
//   #include <pinned/torch.hpp>
//   pinned::pytorch::install();
//
// That call is the whole interface. docs/pytorch.md says how the allocator behaves.
#pragma once

#include "torch/blocks.hpp"
#include "torch/pool.hpp"
#include "torch/statistics.hpp"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <memory>
#include <pthread.h>

namespace pinned::pytorch {
namespace detail {

// The only instance is never destroyed, since a static tensor may be freed after everything else.
class Allocator final : public at::HostAllocator {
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
    blocks_.release_held();
    void *const block = pool_.acquire(size, [this] { return held_blocks_may_return(); });
    statistics_.count_allocation();
    at::DataPtr owned(block, block, release, at::kCPU);
    blocks_.add(block);
    // PyTorch keeps what is allocated in a capture for the graph, whose kernels may use it without record_event.
    if (blocks_.captures.any_is_open())
      if (const Stream stream = current_stream(); stream.handle) Blocks::tie_to_graph(block, stream);
    return owned;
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

  // PyTorch calls these three before a capture, after it, and when the graph is destroyed. The allocator that we
  // replaced needs them too, for graphs that are older than us or share a pool with one that is.
  void begin_allocate_to_pool(c10::MempoolId_t id, std::function<bool(c10::Stream)> filter) override {
    enter();
    replaced_.begin_allocate_to_pool(id, std::move(filter));
    blocks_.captures.begin(id, current_stream());
  }

  void end_allocate_to_pool(c10::MempoolId_t id) override {
    blocks_.captures.end(id);
    blocks_.release_held();
    replaced_.end_allocate_to_pool(id);
  }

  void release_pool(c10::MempoolId_t id) override { replaced_.release_pool(id); }

private:
  explicit Allocator(const pinned_pool_config_t &config)
      : replaced_(*at::getHostAllocator(at::kCUDA)), pool_(config), statistics_(pool_, replaced_) {}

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
      instance_->blocks_.release_held();
    }
    Reading(const Reading &) = delete;
    ~Reading() { --readers_; }
  };

  // Releases the held blocks that it can. The others return when a capture ends, which the capturing thread itself
  // cannot wait for.
  bool held_blocks_may_return() {
    blocks_.release_held();
    if (!blocks_.holds_any()) return false;
    const Stream stream = current_stream();
    return !stream.handle || Visit(stream).state() == Visit::running;
  }

  static void release(void *block) {
    if (!block || forked_) return;
    instance_->statistics_.count_free();
    instance_->blocks_.release(block);
  }

  static Stream stream_of(c10::Stream stream) {
    TORCH_CHECK_VALUE(stream.device_type() == at::kCUDA, "pinned: ", stream, " is not a CUDA stream");
    const c10::DeviceIndex gpu = stream.device().has_index() ? stream.device_index() : cuda().getDevice().index();
    return {static_cast<pinned_stream_t>(stream.native_handle()), static_cast<uint8_t>(gpu)};
  }

  static const c10::impl::DeviceGuardImplInterface &cuda() { return *c10::impl::getDeviceGuardImpl(at::kCUDA); }
  static Stream current_stream() { return stream_of(cuda().getStream(cuda().getDevice())); }

  static inline Allocator *instance_ = nullptr;
  static inline std::atomic<bool> used_{false}, forked_{false};
  static inline std::atomic<int> readers_{0};
  at::HostAllocator &replaced_;
  Pool pool_;
  Statistics statistics_;
  Blocks blocks_;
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
