// Part of pinned/torch.hpp: PyTorch's streams, and their captures, in a form that any thread may query.
// SPDX-License-Identifier: MIT OR Apache-2.0
#pragma once

#include <algorithm>
#include <atomic>
#include <c10/core/Stream.h>
#include <chrono>
#include <cstdint>
#include <dlfcn.h>
#include <functional>
#include <mutex>
#include <pinned.h>
#include <thread>
#include <utility>
#include <vector>

namespace pinned::pytorch::detail {

// The driver is found at run time, so that neither a CUDA header nor a CUDA library is needed to build.
template <class... Arguments> class DriverCall {
public:
  explicit DriverCall(const char *name) {
    if (void *library = dlopen("libcuda.so.1", RTLD_NOW))
      function_ = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  }
  int operator()(Arguments... arguments) const { return function_ ? function_(arguments...) : not_found; }

private:
  static constexpr int not_found = 500;
  int (*function_)(Arguments...) = nullptr;
};

inline void *current_context() {
  static const DriverCall<void **> get("cuCtxGetCurrent");
  void *context = nullptr;
  return get(&context) == 0 ? context : nullptr;
}

// It is retained permanently, so that its streams outlive the CUDA runtime, and a static tensor can still name them.
inline void *primary_context(uint8_t gpu) {
  static const DriverCall<void **, int> retain("cuDevicePrimaryCtxRetain");
  static std::atomic<void *> contexts[UINT8_MAX + 1];
  void *context = contexts[gpu];
  if (!context && retain(&context, gpu) == 0) contexts[gpu] = context;
  return context;
}

struct Stream {
  pinned_stream_t handle;
  uint8_t gpu;

  bool operator==(const Stream &other) const { return handle == other.handle && gpu == other.gpu; }

  // Whether the handle names a stream that only this thread can name: its own, or that of a context it has pushed.
  bool is_local() const {
    constexpr uintptr_t per_thread = 2;
    const auto number = reinterpret_cast<uintptr_t>(handle);
    if (number >= per_thread) return number == per_thread;
    void *const current = current_context();
    return current && current != primary_context(gpu);
  }
};

// Makes a stream's GPU current. PyTorch's default stream is NULL on every GPU, and its device guard leaves a new thread
// without a context.
class Visit {
public:
  enum State {
    running,
    capturing,
    // No event can be recorded now: in a stream callback, beside a blocking stream's capture, or after CUDA has ended.
    unreachable,
  };

  explicit Visit(Stream stream) : stream_(stream) {
    static const DriverCall<void *> push("cuCtxPushCurrent_v2");
    void *const wanted = primary_context(stream.gpu);
    pushed_ = wanted && wanted != current_context() && push(wanted) == 0;
    entered_ = pushed_ || (wanted && wanted == current_context());
  }
  Visit(const Visit &) = delete;
  ~Visit() {
    static const DriverCall<void **> pop("cuCtxPopCurrent_v2");
    void *left = nullptr;
    if (pushed_) pop(&left);
  }

  // After any other error the stream counts as running, so that the library meets the error and quarantines the block.
  State state() const {
    static const DriverCall<pinned_stream_t, int *> is_capturing("cuStreamIsCapturing");
    constexpr int not_permitted = 800, capture_implicit = 906;
    if (!entered_) return unreachable;
    int status = 0;
    const int error = is_capturing(stream_.handle, &status);
    if (error == not_permitted || error == capture_implicit) return unreachable;
    return error == 0 && status != 0 ? capturing : running;
  }

private:
  Stream stream_;
  bool pushed_, entered_;
};

// PyTorch's name for a pool, which graphs may share.
using PoolId = std::pair<unsigned long long, unsigned long long>;
inline constexpr PoolId no_pool{0, 0};

// The captures that PyTorch has announced. Any stream may join one at any moment, and an event that another thread
// records at that moment invalidates it.
class Captures {
public:
  // Says whether a stream is part of a capture.
  using Filter = std::function<bool(c10::Stream)>;

  // Called before the capture starts, and returns once no event is being recorded.
  void begin(PoolId id, Stream stream, Filter filter) {
    {
      const std::lock_guard lock(mutex_);
      open_.push_back({id, stream, std::move(filter), Clock::now()});
      any_ = true;
    }
    while (recording_ != 0) std::this_thread::yield();
  }

  // The pool of the capture that `stream` is part of, or `no_pool`. The newest is asked first, since the filter of a
  // capture that failed may refer to a graph that is gone.
  PoolId pool_of(c10::Stream stream) {
    const std::lock_guard lock(mutex_);
    for (auto capture = open_.rbegin(); capture != open_.rend(); ++capture)
      if (capture->filter && capture->filter(stream)) return capture->id;
    return no_pool;
  }

  void end(PoolId id) {
    forget([&](const Capture &capture) { return capture.id == id; });
  }

  // PyTorch does not announce the end of a capture that fails, so the driver is asked about those that have had time
  // to start.
  bool any_is_open() {
    if (!any_) return false;
    forget([started = Clock::now() - std::chrono::seconds(1)](const Capture &capture) {
      return capture.announced < started && Visit(capture.stream).state() == Visit::running;
    });
    return any_;
  }

  // Calls `record` while no capture can begin, and returns its result. Returns false if a capture is open.
  template <class Record> bool between(const Record &record) {
    if (any_is_open()) return false;
    ++recording_;
    const bool recorded = !any_ && record();
    --recording_;
    return recorded;
  }

private:
  using Clock = std::chrono::steady_clock;
  struct Capture {
    PoolId id;
    Stream stream;
    Filter filter;
    Clock::time_point announced;
  };

  template <class Condition> void forget(const Condition &is_over) {
    const std::lock_guard lock(mutex_);
    open_.erase(std::remove_if(open_.begin(), open_.end(), is_over), open_.end());
    any_ = !open_.empty();
  }

  std::mutex mutex_;
  std::vector<Capture> open_;
  std::atomic<bool> any_{false};
  alignas(64) std::atomic<int> recording_{0};
};

} // namespace pinned::pytorch::detail
