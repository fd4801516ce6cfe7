#include "stand_in.hpp"

#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

at::HostAllocator *chosen = &replaced();
uint8_t chosen_priority = 0;
thread_local CUstream_st *current = nullptr;

// A stream's id is its handle. The adapter only reads, so it has no business with the calls that throw.
struct Streams final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return at::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Device getDevice() const override { return {at::kCUDA, 0}; }
  c10::Stream getStream(c10::Device device) const override { return torch_stream(current, device.index()); }
  void *getStreamNativeHandle(const c10::Stream stream) const override { return reinterpret_cast<void *>(stream.id()); }
  c10::Device exchangeDevice(c10::Device) const override { throw std::logic_error("the device was changed"); }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(c10::Device) const noexcept override { std::abort(); }
  c10::Stream exchangeStream(c10::Stream) const override { throw std::logic_error("the stream was changed"); }
};

C10_REGISTER_GUARD_IMPL(CUDA, Streams)

} // namespace

Replaced &replaced() {
  static auto *allocator = new Replaced;
  return *allocator;
}

c10::Stream torch_stream(CUstream_st *handle, int gpu) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(at::kCUDA, gpu), reinterpret_cast<c10::StreamId>(handle));
}

c10::Stream current_stream() { return torch_stream(current); }

void set_current_stream(CUstream_st *handle) { current = handle; }

at::HostAllocator *at::getHostAllocator(at::DeviceType) { return chosen; }

void at::setHostAllocator(at::DeviceType, at::HostAllocator *allocator, uint8_t priority) {
  if (priority >= chosen_priority) chosen = allocator, chosen_priority = priority;
}
