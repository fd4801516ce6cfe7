// Streams that a test can hold up, GPU buffers, and graphs.
#pragma once

#include "graph_calls.hpp"
#include "system.hpp"
#include "test.hpp"

#include <chrono>
#include <future>

using namespace std::chrono_literals;

// A stream of the current context, with a buffer on its GPU. Making one may wait for the GPU, so a test makes all of
// them before it holds any up. They last until the process ends.
class Lane {
public:
  explicit Lane(size_t bytes = MiB, unsigned flags = cu::non_blocking);
  // For a default stream.
  Lane(size_t bytes, cu::Stream handle, bool);
  operator cu::Stream() const { return stream; }

  // Nothing that is queued after this runs until resume().
  void hold_up();
  void resume();
  void finish();
  bool is_busy() const { return cu::StreamQuery(stream) == cu::not_ready; }
  void upload(const void *block, size_t size, size_t offset = 0) const;
  // Whether the GPU's buffer holds what fill() wrote. The stream is idle.
  bool received(size_t size, uint64_t seed, size_t offset = 0) const;

  cu::Stream stream = nullptr;
  cu::DevicePointer buffer = 0;

private:
  static constexpr size_t flag_count = 1024;
  cu::WaitKernel kernel_;
  volatile uint32_t *flags_ = nullptr;
  size_t holds_ = 0;
};

// Resumes a lane a little later from another thread, so that a call can be seen to wait for it.
class ResumeSoon {
public:
  explicit ResumeSoon(Lane &lane)
      : thread_([this, &lane] { std::this_thread::sleep_for(100ms), resumed_ = true, lane.resume(); }) {}
  ~ResumeSoon() { thread_.join(); }
  bool happened() const { return resumed_; }

private:
  std::atomic<bool> resumed_ = false;
  std::thread thread_;
};

// Whether `condition` comes true within ten seconds.
bool eventually(const std::function<bool()> &condition);
pinned_status_t acquire_within(pinned_pool_t *pool, size_t size, uint64_t timeout_us, void **block);

// Starts an acquire on another thread, and returns once it is waiting.
std::future<pinned_status_t> start_waiting(const Pool &pool, size_t size, void **block,
                                           uint64_t timeout_us = PINNED_WAIT_FOREVER);

struct Ending {
  int status;
  std::string output;
};

// Runs `body` in a forked child, which then leaves through exit(). Gives its wait status and all that it printed.
Ending in_child(const std::function<void()> &body);
void passes_in_child(const std::function<void()> &body);
