// Parts of a buffer that share its block.
#ifndef PINNED_SLICE_HPP
#define PINNED_SLICE_HPP

#include "buffer.hpp"

#include <memory>

namespace pinned {
inline namespace PINNED_DETAIL_NAMESPACE {

/// A std::span that keeps its block alive, and converts to one under C++20. Copies share the elements, and may be used
/// and destroyed on any threads. The last slice of a block destroys the buffer, and waits only if that does.
template <class T> class slice {
public:
  using value_type = std::remove_const_t<T>;

  slice() noexcept = default;
  /// Takes ownership of the buffer.
  explicit slice(buffer<value_type> &&whole)
      : whole_(std::make_shared<buffer<value_type>>(std::move(whole))), size_(whole_->size()) {}
  /// From slice<T> to slice<const T>.
  template <class Mutable, class = std::enable_if_t<std::is_same_v<const Mutable, T> && !std::is_const_v<Mutable>>>
  slice(slice<Mutable> other) noexcept : whole_(std::move(other.whole_)), offset_(other.offset_), size_(other.size_) {}

  /// The `count` elements from `offset` on. A range that passes the end of this slice is refused.
  slice subslice(size_t offset, size_t count, error *outcome = nullptr) const {
    slice part;
    if (offset > size() || count > size() - offset) {
      detail::refuse(outcome, PINNED_ERR_INVALID_ARGUMENT,
                     "%zu elements from offset %zu pass the end of a slice of %zu; ask for a range inside it", count,
                     offset, size());
      return part;
    }
    check(PINNED_OK, outcome);
    part.whole_ = whole_, part.offset_ = offset_ + offset, part.size_ = count;
    return part;
  }

  T *data() const noexcept { return whole_ ? whole_->data() + offset_ : nullptr; }
  size_t size() const noexcept { return whole_ ? size_ : 0; }
  size_t size_bytes() const noexcept { return size() * sizeof(T); }
  bool empty() const noexcept { return size() == 0; }
  T *begin() const noexcept { return data(); }
  T *end() const noexcept { return data() + size(); }
  /// The index is not checked.
  T &operator[](size_t index) const noexcept { return data()[index]; }

  /// Uses are those of the whole block, whichever slice recorded them.
  void record_use(pinned_stream_t stream, error *outcome = nullptr) const {
    pinned::record_use(block(), stream, outcome);
  }
  /// WAITS for the recorded uses, and returns whether they have ended.
  bool wait(time_limit timeout = wait_forever, error *outcome = nullptr) const {
    return pinned::wait(block(), timeout, outcome);
  }

private:
  template <class> friend class slice;
  // Not data(), which for an empty slice at the end points into the next block.
  const void *block() const noexcept { return whole_ ? whole_->data() : nullptr; }

  std::shared_ptr<buffer<value_type>> whole_;
  size_t offset_ = 0;
  size_t size_ = 0;
};

template <class T> slice(buffer<T> &&) -> slice<T>;

} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
