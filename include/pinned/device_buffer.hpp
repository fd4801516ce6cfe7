// A cached allocation on a GPU as an array of T.
#ifndef PINNED_DEVICE_BUFFER_HPP
#define PINNED_DEVICE_BUFFER_HPP

#include "detail.hpp"

namespace pinned {
inline namespace PINNED_DETAIL_NAMESPACE {

/// The elements are unspecified, and `data` is a device address. See `owned_array` for that, size, size_bytes, empty
/// and detach.
///
/// Its destructor is `free`: the memory is reused after its recorded uses, and any other use, such as a kernel's, must
/// have ended. It never waits for the GPU.
template <class T> class device_buffer : public detail::owned_array<T, pinned_device_free> {
  static_assert(alignof(T) <= 256, "device buffers are aligned to 256 bytes, and the element type needs more");

public:
  device_buffer() noexcept = default;
  /// Allocates on the GPU with this ordinal, with pinned_device_alloc.
  device_buffer(int32_t gpu, size_t count, error *outcome = nullptr) {
    pinned_device_buffer_t made = PINNED_INIT(pinned_device_buffer_t);
    if (detail::countable<T>(count, outcome) && check(pinned_device_alloc(gpu, count * sizeof(T), &made), outcome))
      this->own(made.ptr, count);
  }

  /// Checks that a device buffer of this library starts at `ptr` and can hold the elements. If not, the caller still
  /// owns it.
  static device_buffer adopt(void *ptr, size_t count, error *outcome = nullptr) {
    device_buffer adopted;
    pinned_device_buffer_t found = PINNED_INIT(pinned_device_buffer_t);
    if (check(ptr ? pinned_device_query(ptr, &found) : PINNED_OK, outcome) &&
        detail::adoptable<T>(ptr, count, found.ptr, found.size, outcome))
      adopted.own(ptr, count);
    return adopted;
  }

  /// Call it after enqueuing work that uses the buffer. A copier does so itself.
  void record_use(pinned_stream_t stream, error *outcome = nullptr) const {
    check(pinned_device_record_use(this->data(), stream), outcome);
  }

  /// `free` and `free_after` leave it empty, even if they fail.
  void free(error *outcome = nullptr) { check(pinned_device_free(this->detach()), outcome); }
  /// The memory is also not reused before what is queued on `stream` has ended.
  void free_after(pinned_stream_t stream, error *outcome = nullptr) {
    check(pinned_device_free_after(this->detach(), stream), outcome);
  }
};

} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
