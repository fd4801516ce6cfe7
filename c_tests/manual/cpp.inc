#include <numeric>
#include <pinned.hpp>

void send_positions(const pinned::copier &copier, pinned::device_buffer<int> &device, pinned_stream_t stream) {
  pinned::buffer<int> host(device.size());
  std::iota(host.begin(), host.end(), 0);
  copier.write(device, 0, host, stream);
} // Nothing waits here, and the block is not reused until the copy has ended.

pinned::pool make_staging() {
  pinned_pool_config_t config{};
  config.max_bytes = 64 << 20;
  return pinned::pool(config);
}

std::pair<pinned::slice<float>, pinned::slice<float>> keys_and_values(const pinned::pool &pool, size_t count) {
  const pinned::slice both(pinned::buffer<float>(pool, 2 * count));
  return {both.subslice(0, count), both.subslice(count, count)};
}

std::vector<int, pinned::allocator<int>> tokens_in(const pinned::pool &pool) {
  return {{1, 2, 3}, pinned::allocator<int>(pool)};
}

void load_until(const pinned::copier &copier, const std::vector<pinned_file_copy_t> &tensors,
                std::chrono::steady_clock::time_point deadline, pinned_stream_t stream) {
  copier.read_files(tensors, {}, stream, [&](uint64_t done, uint64_t total) {
    return done == total || std::chrono::steady_clock::now() < deadline;
  });
}

pinned::buffer<char> largest_up_to(const pinned::pool &pool, size_t bytes) {
  for (pinned::error error;; bytes /= 2) {
    pinned::buffer<char> staging(pool, bytes, {}, &error);
    if (error.status() != PINNED_ERR_EXHAUSTED && error.status() != PINNED_ERR_TOO_LARGE) return staging;
  }
}
