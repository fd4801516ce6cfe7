// The calls that need no owner: those on any pointer of ours, such as a vector's, and those on the whole process.
#ifndef PINNED_PROCESS_HPP
#define PINNED_PROCESS_HPP

#include "error.hpp"

#include <chrono>

namespace pinned {
inline namespace PINNED_NAMESPACE {

/// For a timeout: no deadline.
inline constexpr std::chrono::microseconds wait_forever = std::chrono::microseconds::max();

/// Notes that the work queued on `stream` so far uses the block or registration that `ptr` points into, so call it
/// after enqueuing. Null, the address of what is empty, has nothing to record.
inline void record_use(const void *ptr, pinned_stream_t stream, error *outcome = nullptr) {
  check(pinned_record_use(ptr, stream), outcome);
}

/// WAITS for the uses recorded so far, and gives whether they have ended. A timeout is no failure, and 0 only polls.
inline bool wait(const void *ptr, std::chrono::microseconds timeout = wait_forever, error *outcome = nullptr) {
  const uint64_t microseconds = timeout.count() < 0 ? 0 : static_cast<uint64_t>(timeout.count());
  const pinned_status_t status = pinned_wait(ptr, timeout == wait_forever ? PINNED_WAIT_FOREVER : microseconds);
  check(status == PINNED_ERR_TIMEOUT ? PINNED_OK : status, outcome);
  return status == PINNED_OK;
}

/// Describes the block or registration that `ptr` points into.
inline pinned_info_t query(const void *ptr, error *outcome = nullptr) {
  pinned_info_t info = PINNED_INIT(pinned_info_t);
  check(pinned_query(ptr, &info), outcome);
  return info;
}

/// The statistics of the whole process.
inline pinned_stats_t stats(error *outcome = nullptr) {
  pinned_stats_t snapshot = PINNED_INIT(pinned_stats_t);
  check(pinned_stats(&snapshot), outcome);
  return snapshot;
}

/// Gives back every pool's idle memory beyond `keep_bytes`, and tells how many bytes went. It may WAIT for kernels.
inline size_t trim(size_t keep_bytes = 0, error *outcome = nullptr) {
  size_t released = 0;
  check(pinned_trim(keep_bytes, &released), outcome);
  return released;
}

/// Writes every pool, region and block to a JSON file, for `pinnedctl report`. Never waits for the GPU.
inline void dump(const char *path, error *outcome = nullptr) { check(pinned_dump(path), outcome); }

} // namespace PINNED_NAMESPACE
} // namespace pinned

#endif
