// Feeds a GPU with batches of varying size from libtorch, without ever waiting for a copy.
#include <cstdio>
#include <pinned/torch.hpp>
#include <torch/types.h>

// It is freed after main, when the CUDA runtime may be gone.
static torch::Tensor last_batch;

int main() try {
  pinned_pool_config_t config{};
  config.max_bytes = 256 << 20;
  pinned::pytorch::install(config);

  torch::Tensor wrong = torch::zeros({}, torch::dtype(torch::kLong).device(torch::kCUDA));
  for (int step = 1; step <= 100; step++) {
    // This drops the batch before, whose memory is reused once its copy has ended.
    last_batch = torch::full({step * 37 % 101, 1 << 16}, step, torch::dtype(torch::kInt).pinned_memory(true));
    wrong += last_batch.to(torch::kCUDA, /*non_blocking=*/true).ne(step).sum();
  }

  const bool intact = wrong.item<int64_t>() == 0;
  const long long peak = at::getHostAllocator(at::kCUDA)->get_stats().allocated_bytes.peak;
  std::printf("%s, through %lld MiB of pinned memory\n", intact ? "every batch arrived intact" : "WRONG", peak >> 20);
  return !intact;
} catch (const c10::Error &error) {
  std::fprintf(stderr, "%s\n", error.what_without_backtrace());
  return 1;
}
