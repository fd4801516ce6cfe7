// A block of pinned memory as an array of T.
#ifndef PINNED_BUFFER_HPP
#define PINNED_BUFFER_HPP

#include "pool.hpp"
#include "process.hpp"

namespace pinned {
inline namespace PINNED_DETAIL_NAMESPACE {

/// The elements are aligned for T, which is trivially copyable, and are unspecified without PINNED_ZERO. It is a
/// contiguous range, so under C++20 it converts to std::span. See `owned_array` for data, size, size_bytes, empty and
/// detach.
///
/// Its destructor is `free`: the block is reused after its recorded uses, and any other use must have ended. That never
/// waits for the GPU, except that it WAITS for running kernels to free a dedicated region.
template <class T> class buffer : public detail::owned_array<T, pinned_free> {
public:
  buffer() noexcept = default;

  /// Allocates with pinned_alloc.
  explicit buffer(size_t count) { allocate(detail::source(), count); }
  buffer(size_t count, pinned_alloc_options_t options, error *outcome = nullptr) {
    void *block = nullptr;
    options = for_elements(options);
    if (detail::countable<T>(count, outcome) && check(pinned_alloc_with(count * sizeof(T), &options, &block), outcome))
      this->own(block, count);
  }

  /// Allocates with pinned_pool_acquire. With `timeout_us` it WAITS at the pool's limit.
  buffer(pool_ref from, size_t count) { allocate(detail::source(from), count); }
  buffer(pool_ref from, size_t count, pinned_acquire_options_t options, error *outcome = nullptr) {
    void *block = nullptr;
    options = for_elements(options);
    if (detail::countable<T>(count, outcome) &&
        check(pinned_pool_acquire_with(from.get(), count * sizeof(T), &options, &block), outcome))
      this->own(block, count);
  }

  /// Checks that a block starts at `block` and can hold the elements. If not, the caller still owns it.
  static buffer adopt(void *block, size_t count, error *outcome = nullptr) {
    buffer adopted;
    pinned_info_t info = PINNED_INIT(pinned_info_t);
    if (detail::query_as(PINNED_KIND_BLOCK, block, &info, outcome) &&
        detail::adoptable<T>(block, count, info.base, info.size, outcome))
      adopted.own(block, count);
    return adopted;
  }

  T *begin() noexcept { return this->data(); }
  T *end() noexcept { return begin() + this->size(); }
  const T *begin() const noexcept { return this->data(); }
  const T *end() const noexcept { return begin() + this->size(); }
  /// The index is not checked.
  T &operator[](size_t index) noexcept { return begin()[index]; }
  const T &operator[](size_t index) const noexcept { return begin()[index]; }

  /// Call it after enqueuing work that uses the buffer. A copier does so itself.
  void record_use(pinned_stream_t stream, error *outcome = nullptr) const {
    pinned::record_use(begin(), stream, outcome);
  }
  /// WAITS for the recorded uses, and returns whether they have ended.
  bool wait(time_limit timeout = wait_forever, error *outcome = nullptr) const {
    return pinned::wait(begin(), timeout, outcome);
  }

  /// `free`, `free_after` and `free_sync` leave it empty, even if they fail.
  void free(error *outcome = nullptr) { check(pinned_free(this->detach()), outcome); }
  /// The block is also not reused before what is queued on `stream` has ended. Never waits for the GPU.
  void free_after(pinned_stream_t stream, error *outcome = nullptr) {
    check(pinned_free_after(this->detach(), stream), outcome);
  }
  /// WAITS for all work on every GPU in use, as cudaFreeHost does. In a stream callback, where ONNX Runtime frees its
  /// buffers, it fails and quarantines the block. Call free() there.
  void free_sync(error *outcome = nullptr) { check(pinned_free_sync(this->detach()), outcome); }

private:
  void allocate(detail::source from, size_t count) {
    if (detail::countable<T>(count, nullptr))
      this->own(from.allocate(count * sizeof(T), alignof(T), 0, nullptr), count);
  }

  template <class Options> static Options for_elements(Options options) noexcept {
    // An alignment that is not a power of two is passed on unchanged, so that the C call refuses it.
    const bool is_valid = (options.alignment & (options.alignment - 1)) == 0;
    if (is_valid && options.alignment < alignof(T)) options.alignment = alignof(T);
    return detail::sized(options);
  }
};

} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
