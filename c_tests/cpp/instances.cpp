// Makes a compiler look at every method of the templates.
#include <pinned.hpp>

template class pinned::buffer<float>;
template class pinned::slice<float>;
template class pinned::slice<const float>;
template class pinned::device_buffer<float>;
template class pinned::allocator<float>;

void copy_both_ways(const pinned::copier &copier, pinned::buffer<float> &host, pinned::device_buffer<float> &device) {
  const pinned_copy_t batch[] = {{device.data(), host.data(), host.size_bytes()}};
  copier.copy_batch(batch, nullptr);
  copier.write(device, 0, host, nullptr);
  copier.read(host, device, 0, nullptr);
}

bool report(uint64_t done, uint64_t total);

void copy_files(const pinned::copier &copier, const pinned_file_copy_t (&copies)[2], pinned::error *outcome) {
  copier.read_files(copies, {}, nullptr, outcome);
  copier.write_files(copies, {}, nullptr, nullptr);
  copier.read_files(copies, {}, nullptr, report);
  copier.write_files(copies, {}, nullptr, [calls = 0](uint64_t, uint64_t) mutable { calls++; }, outcome);
}
