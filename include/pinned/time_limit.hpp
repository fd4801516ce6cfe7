// How long a call may wait.
#ifndef PINNED_TIME_LIMIT_HPP
#define PINNED_TIME_LIMIT_HPP

#include "../pinned.h"

#include <chrono>

namespace pinned {

/// Any std::chrono::duration converts to it, rounded up to whole microseconds. One that is not positive only polls, and
/// one of 100 years or more, such as a duration's max(), has no deadline.
class time_limit {
public:
  template <class Rep, class Period>
  constexpr time_limit(std::chrono::duration<Rep, Period> span) noexcept : microseconds_(round_up(span)) {}

  /// Returns the value for a `timeout_us` of the C interface.
  constexpr uint64_t microseconds() const noexcept { return microseconds_; }

private:
  // A conversion between integers could overflow. A double holds every count below the bound exactly.
  static constexpr uint64_t round_up(std::chrono::duration<double, std::micro> span) noexcept {
    if (!(span.count() > 0)) return 0;
    if (span >= std::chrono::hours(100 * 365 * 24)) return PINNED_WAIT_FOREVER;
    const auto whole = static_cast<uint64_t>(span.count());
    return static_cast<double>(whole) < span.count() ? whole + 1 : whole;
  }

  uint64_t microseconds_;
};

/// No deadline.
inline constexpr time_limit wait_forever = std::chrono::hours::max();

} // namespace pinned

#endif
