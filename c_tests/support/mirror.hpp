// Memory with a record of what it should hold, for tests that check every byte that a copy should and should not touch.
#pragma once

#include "copier.hpp"

// `mixed` is pageable memory with two adjacent registrations of ours and one of the program's own in it.
enum class Memory { gpu, managed, pinned, pageable, mixed };

class Mirror {
public:
  // Takes new memory, which lasts until the process ends.
  Mirror(const Lane &lane, Memory kind, size_t size);
  Mirror(const Lane &lane, char *memory, size_t size, bool is_on_gpu, uint64_t seed);

  // Fills the memory and the record alike. The lane is idle.
  void refill(uint64_t seed);
  // Waits for the lane first.
  bool is_true() const;
  // For host memory. It does not wait.
  bool is_true_already() const;

  char *const base;
  Bytes expected;

private:
  const Lane &lane_;
  bool is_on_gpu_;
};

// A batch between host memory and a lane's buffer, which start with the patterns of the seeds 1 and 2.
class Model {
public:
  Model(const Lane &lane, char *memory, size_t size)
      : host(lane, memory, size, false, 1), gpu(lane, on_gpu(lane), size, true, 2), lane_(lane) {}

  void add(bool up, size_t host_offset, size_t gpu_offset, size_t size);
  // Uploads of `size` bytes that are no neighbours.
  void scatter(size_t count, size_t size);
  pinned_status_t run(const Copier &copier) const {
    return pinned_copy_batch(copier, copies.data(), copies.size(), lane_);
  }
  bool is_true() const { return gpu.is_true() && host.is_true_already(); }

  Mirror host, gpu;
  std::vector<pinned_copy_t> copies;
  size_t bytes = 0;

private:
  const Lane &lane_;
};

char *new_memory(Memory kind, size_t size);

// Runs `body` with a roomy copier, with the smallest one, with one that has no kernel, and with one whose staging a
// stuck stream holds. The body must not pin or allocate GPU memory, since that may wait for the stuck stream.
void with_each_copier(const std::function<void(const Copier &)> &body);

// A size from 1 to `largest`. Each power of two is as likely as any other.
size_t random_size(std::mt19937 &random, size_t largest);

// The driver's calls so far that move bytes: copies and kernels. A real driver does not count them, and gives 0.
inline uint64_t copy_calls() { return is_simulated() ? sim::count("cuMemcpy") + sim::count("cuLaunchKernel") : 0; }
