#include "torch_peer.hpp"
#include "serving.hpp"
#include "workloads.hpp"

#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <pinned/torch.hpp>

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
  Block get(size_t size, cu::Stream) { return get(size); }
  Block get_waiting(size_t size) { return get(size); }
  void put(Block &&block, cu::Stream stream) {
    allocator_->record_event(block.get(), block.get_context(), c10::cuda::getStreamFromExternal(stream, 0).unwrap());
    block.clear();
  }
  void put_many(Block *blocks, size_t count, cu::Stream stream) {
    for (size_t i = 0; i < count; i++) put(std::move(blocks[i]), stream);
  }
  void trim() { allocator_->empty_cache(); }
  // It gives nothing back unasked, so what it holds at the end is its peak.
  size_t peak_held() { return allocator_->get_stats().allocated_bytes.current; }

private:
  at::HostAllocator *allocator_;
};

} // namespace

std::vector<double> measure_torch_here(const std::string &row) {
  if (const std::string adapter = "adapter-"; row.rfind(adapter, 0) == 0) {
    pinned::pytorch::install();
    return measure_torch_here(row.substr(adapter.size()));
  }
  if (row == "model") return model_pinning_times<Torch>();
  if (row == "warm") return warm_pairs<Torch>();
  if (row == "stream") return warm_pairs<Torch, true>();
  if (row == "unbound") return {unbound_pair<Torch>()};
  if (row == "step") return {step_block<Torch>(1), step_block<Torch>(8)};
  if (row == "serving") {
    Torch torch;
    return serve(torch, serving_blocks);
  }
  std::vector<double> figures;
  if (row == "large")
    for (size_t size : {4 * MiB, 16 * MiB})
      for (int threads : {1, 8}) figures.push_back(warm_pair<Torch>(size, threads));
  if (row == "handoff")
    for (size_t size : warm_sizes) figures.push_back(handoff<Torch>(size));
  if (row == "cold") figures.push_back(cold_allocation<Torch>());
  if (row == "stall") figures.push_back(worst_launch<Torch>());
  if (row == "churn") figures.push_back(churn_ratio<Torch>(1));
  return figures;
}
