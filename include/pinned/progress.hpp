// A closure as the progress callback of a C call. The names here are not part of the API.
#ifndef PINNED_PROGRESS_HPP
#define PINNED_PROGRESS_HPP

#include "error.hpp"

#include <cstdint>
#include <exception>
#include <type_traits>

namespace pinned {
inline namespace PINNED_DETAIL_NAMESPACE {
namespace detail {

template <class Closure> using if_progress = std::enable_if_t<std::is_invocable_v<Closure &, uint64_t, uint64_t>>;

/// An exception must not unwind through the C call, so it cancels that call and is kept until `finish`.
template <class Closure> class progress_adapter {
  using result = std::invoke_result_t<Closure &, uint64_t, uint64_t>;
  static_assert(std::is_void_v<result> || std::is_same_v<result, bool>,
                "a progress closure returns nothing, or a bool that is true to go on");

public:
  explicit progress_adapter(Closure &closure) noexcept : closure_(closure) {}

  /// A pinned_progress_callback_t, whose data is the adapter.
  static int32_t callback(uint64_t done, uint64_t total, void *data) noexcept {
    auto &self = *static_cast<progress_adapter *>(data);
#ifdef __cpp_exceptions
    try {
      return !self.goes_on(done, total);
    } catch (...) {
      self.thrown_ = std::current_exception();
      return 1;
    }
#else
    return !self.goes_on(done, total);
#endif
  }

  /// Like `check`, but throws what the closure threw, if anything.
  void finish(pinned_status_t status, error *outcome) const {
    if (outcome || !thrown_) check(status, outcome);
    if (thrown_) std::rethrow_exception(thrown_);
  }

private:
  bool goes_on(uint64_t done, uint64_t total) {
    if constexpr (std::is_void_v<result>) {
      closure_(done, total);
      return true;
    } else {
      return closure_(done, total);
    }
  }

  Closure &closure_;
  std::exception_ptr thrown_;
};

} // namespace detail
} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
