#include "torch_peer.hpp"
#include "workloads.hpp"

#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAStream.h>

namespace {

class Torch {
public:
  using Block = c10::DataPtr;
  static void *address(const Block &block) { return block.get(); }

  Torch() {
    at::globalContext().lazyInitDevice(c10::DeviceType::CUDA);
    allocator_ = at::getHostAllocator(at::kCUDA);
    allocator_->reset_peak_stats();
  }
  ~Torch() { trim(); }
  Block get(size_t size) { return allocator_->allocate(size); }
  void put(Block &&block) { block.clear(); }
  void trim() { allocator_->empty_cache(); }
  // It gives nothing back unasked, so what it holds at the end is its peak.
  size_t peak_held() { return allocator_->get_stats().allocated_bytes.current; }

private:
  at::HostAllocator *allocator_;
};

} // namespace

std::vector<double> measure_torch_here(const std::string &row) {
  std::vector<double> figures;
  if (row == "warm")
    for (int threads : {1, 8}) {
      for (size_t size : warm_sizes) figures.push_back(warm_pair<Torch>(size, threads));
      figures.push_back(warm_pair<Torch>(0, threads));
    }
  if (row == "handoff")
    for (size_t size : warm_sizes) figures.push_back(handoff<Torch>(size));
  if (row == "cold") figures.push_back(cold_allocation<Torch>());
  if (row == "stall") figures.push_back(worst_launch<Torch>());
  if (row == "churn") figures.push_back(churn_ratio<Torch>(1));
  return figures;
}
