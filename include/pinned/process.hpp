// The calls that need no owner: those on any pointer of this library, such as a vector's, and those on the whole
// process.
#ifndef PINNED_PROCESS_HPP
#define PINNED_PROCESS_HPP

#include "error.hpp"
#include "time_limit.hpp"

namespace pinned {
inline namespace PINNED_DETAIL_NAMESPACE {

/// Records that the work queued on `stream` so far uses the block or registration that `ptr` points into, so call it
/// after enqueuing. Null, which is the address of an empty buffer, records nothing.
inline void record_use(const void *ptr, pinned_stream_t stream, error *outcome = nullptr) {
  check(pinned_record_use(ptr, stream), outcome);
}

/// Releases blocks, such as those that buffers `detach`, with one event on `stream` for all. Null is skipped, and every
/// valid block is consumed. Never waits for the GPU.
inline void free_many_after(void *const *blocks, size_t count, pinned_stream_t stream, error *outcome = nullptr) {
  check(pinned_free_many_after(blocks, count, stream), outcome);
}

/// WAITS for the uses recorded so far, and returns whether they have ended. A timeout is not an error, and 0 only
/// polls.
inline bool wait(const void *ptr, time_limit timeout = wait_forever, error *outcome = nullptr) {
  const pinned_status_t status = pinned_wait(ptr, timeout.microseconds());
  check(status == PINNED_ERR_TIMEOUT ? PINNED_OK : status, outcome);
  return status == PINNED_OK;
}

/// Describes the block or registration that `ptr` points into.
inline pinned_info_t query(const void *ptr, error *outcome = nullptr) {
  pinned_info_t info = PINNED_INIT(pinned_info_t);
  check(pinned_query(ptr, &info), outcome);
  return info;
}

/// Returns the statistics of the whole process.
inline pinned_stats_t stats(error *outcome = nullptr) {
  pinned_stats_t snapshot = PINNED_INIT(pinned_stats_t);
  check(pinned_stats(&snapshot), outcome);
  return snapshot;
}

/// Frees the pools' idle memory beyond `keep_bytes`, and returns the number of bytes freed. It may WAIT for kernels.
inline size_t trim(size_t keep_bytes = 0, error *outcome = nullptr) {
  size_t released = 0;
  check(pinned_trim(keep_bytes, &released), outcome);
  return released;
}

/// Makes every pool start again with new memory, as is needed after a device reset. It may WAIT for kernels.
inline void invalidate(error *outcome = nullptr) { check(pinned_invalidate(), outcome); }

/// Limits the bytes that all pools and registrations hold together. 0 restores PINNED_LIMIT.
inline void set_limit(size_t bytes, error *outcome = nullptr) { check(pinned_set_limit(bytes), outcome); }

/// Returns the statistics of a GPU's device buffers, which `stats` leaves out.
inline pinned_stats_t device_stats(int32_t gpu, error *outcome = nullptr) {
  pinned_stats_t snapshot = PINNED_INIT(pinned_stats_t);
  check(pinned_device_stats(gpu, &snapshot), outcome);
  return snapshot;
}

/// Like `trim`, for a GPU's device buffers. `trim` does not free those. It may WAIT for kernels.
inline size_t device_trim(int32_t gpu, size_t keep_bytes = 0, error *outcome = nullptr) {
  size_t released = 0;
  check(pinned_device_trim(gpu, keep_bytes, &released), outcome);
  return released;
}

/// Limits the bytes that a GPU's device buffers hold, and those that stay idle. 0 means no limit.
inline void device_set_limits(int32_t gpu, size_t max_bytes, size_t keep_bytes, error *outcome = nullptr) {
  check(pinned_device_set_limits(gpu, max_bytes, keep_bytes), outcome);
}

/// Writes every pool, region and block to a JSON file, for `pinnedctl report`. Never waits for the GPU.
inline void dump(const char *path, error *outcome = nullptr) { check(pinned_dump(path), outcome); }

} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
