// The caller's own memory, pinned for as long as an object lives.
#ifndef PINNED_REGISTRATION_HPP
#define PINNED_REGISTRATION_HPP

#include "detail.hpp"
#include "process.hpp"

namespace pinned {
inline namespace PINNED_DETAIL_NAMESPACE {

/// The memory must stay mapped until it is unregistered, so declare this object after the memory's owner.
///
/// Its destructor is `unregister`, which WAITS for the recorded uses and for running kernels. That fails while a graph
/// that uses the range exists. The range then stays pinned and counted, and must still not be unmapped, so destroy such
/// graphs first. A failure is logged.
class registration {
public:
  registration() noexcept = default;
  registration(const void *ptr, size_t bytes, pinned_register_options_t options = {}, error *outcome = nullptr) {
    options = detail::sized(options);
    // A size of 0 registers nothing, and `ptr` may then be the start of another registration.
    if (check(pinned_register_with(ptr, bytes, &options), outcome) && bytes != 0) range_ = range(ptr), bytes_ = bytes;
  }

  /// Takes ownership of a range from pinned_register or pinned_import. If none starts at `ptr`, it is refused.
  static registration adopt(const void *ptr, error *outcome = nullptr) {
    registration adopted;
    pinned_info_t info = PINNED_INIT(pinned_info_t);
    if (detail::query_as(PINNED_KIND_REGISTRATION, ptr, &info, outcome) &&
        detail::adoptable<char>(ptr, info.size, info.base, info.size, outcome))
      adopted.range_ = range(ptr), adopted.bytes_ = info.size;
    return adopted;
  }
  /// Leaves it empty. The caller unregisters the range.
  [[nodiscard]] const void *detach() noexcept { return range_.detach(); }

  /// Null if it is empty.
  const void *data() const noexcept { return range_.get(); }
  size_t size_bytes() const noexcept { return data() ? bytes_ : 0; }
  bool empty() const noexcept { return !data(); }

  /// Call it after enqueuing work that uses the range. A copier does so itself.
  void record_use(pinned_stream_t stream, error *outcome = nullptr) const {
    pinned::record_use(data(), stream, outcome);
  }
  /// WAITS for the recorded uses, and returns whether they have ended.
  bool wait(time_limit timeout = wait_forever, error *outcome = nullptr) const {
    return pinned::wait(data(), timeout, outcome);
  }

  /// Leaves it empty. If it fails, the range is still owned, so it can be tried again.
  void unregister(error *outcome = nullptr) {
    if (check(pinned_unregister(data()), outcome)) range_.detach();
  }

private:
  using range = detail::owned<const void, pinned_unregister>;

  range range_;
  size_t bytes_ = 0;
};

} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
