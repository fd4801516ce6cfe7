// PyTorch's figures. It reads its settings once, so each figure comes from a process of its own.
#pragma once

#include <cmath>
#include <string>
#include <vector>

// Runs the workloads that `row` names on PyTorch's host allocator, in this process.
std::vector<double> measure_torch_here(const std::string &row);

// The same in a new process, with these PYTORCH_CUDA_ALLOC_CONF settings. Without PyTorch every figure is NaN.
std::vector<double> measure_torch(const std::string &row, size_t figures, const std::string &settings = "");

constexpr char background_threads[] = "pinned_use_background_threads:True";
constexpr const char *registering_torch = "pinned_use_cuda_host_register:True,pinned_num_register_threads:16";

// PyTorch's better figures, with and without its background thread.
inline std::vector<double> best_of_torch(const std::string &row, size_t count) {
  std::vector<double> best = measure_torch(row, count);
  const std::vector<double> helped = measure_torch(row, count, background_threads);
  for (size_t i = 0; i < count; i++) best[i] = std::fmin(best[i], helped[i]);
  return best;
}
