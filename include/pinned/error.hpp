// How a failure reaches the caller: thrown, or stored in a pinned::error.
#ifndef PINNED_ERROR_HPP
#define PINNED_ERROR_HPP

#include "../pinned.h"

#include <cstdio>
#include <cstdlib>
#include <new>
#include <stdexcept>

// Code built without exceptions gets types of other names, so the linker never swaps in a function of the other kind,
// not even one of std::vector<T, pinned::allocator<T>>. The tag puts the difference into return types' names too.
#ifdef __cpp_exceptions
#define PINNED_DETAIL_NAMESPACE throwing
#else
#define PINNED_DETAIL_NAMESPACE aborting
namespace pinned {
inline namespace aborting __attribute__((abi_tag)) {}
} // namespace pinned
#endif

namespace pinned {

/// The outcome of a call. Every exception of this library can be caught as this class, and as a std::exception. The
/// class does not derive from std::exception, since that would be an ambiguous base of out_of_memory. Rethrow with
/// `throw;`.
class error {
public:
  /// No failure.
  error() noexcept = default;
  error(pinned_status_t status, const char *message, int32_t cuda_error = 0) noexcept
      : status_(status), cuda_error_(cuda_error) {
    std::snprintf(message_, sizeof message_, "%s", message);
  }

  /// Whether the call failed.
  explicit operator bool() const noexcept { return status_ != PINNED_OK; }
  pinned_status_t status() const noexcept { return status_; }
  /// The CUresult behind the failure, or 0.
  int32_t cuda_error() const noexcept { return cuda_error_; }
  /// The cause, the numbers and the remedy.
  const char *what() const noexcept { return message_; }
  void clear() noexcept { status_ = PINNED_OK, cuda_error_ = 0, message_[0] = '\0'; }

private:
  pinned_status_t status_ = PINNED_OK;
  int32_t cuda_error_ = 0;
  // Stored inline, so that reporting a lack of memory allocates nothing.
  char message_[1024] = "";
};

/// Thrown for PINNED_ERR_OUT_OF_MEMORY, PINNED_ERR_EXHAUSTED and PINNED_ERR_TOO_LARGE. Any other status is thrown as a
/// std::runtime_error.
class out_of_memory : public std::bad_alloc, public error {
public:
  explicit out_of_memory(const error &cause) noexcept : error(cause) {}
  const char *what() const noexcept override { return error::what(); }
};

inline namespace PINNED_DETAIL_NAMESPACE {
namespace detail {

class other_error : public std::runtime_error, public error {
public:
  explicit other_error(const error &cause) : std::runtime_error(cause.what()), error(cause) {}
};

[[noreturn]] inline void raise(const error &cause) {
#ifdef __cpp_exceptions
  const pinned_status_t status = cause.status();
  if (status == PINNED_ERR_OUT_OF_MEMORY || status == PINNED_ERR_EXHAUSTED || status == PINNED_ERR_TOO_LARGE)
    throw out_of_memory(cause);
  throw other_error(cause);
#else
  std::fprintf(stderr, "%s: %s\n", pinned_status_name(cause.status()), cause.what());
  std::abort();
#endif
}

/// Stores the failure in `outcome` and returns false. If `outcome` is null, throws or aborts.
__attribute__((cold)) inline bool fail(error *outcome, pinned_status_t status, const char *message, int32_t cuda) {
  const error cause(status, message, cuda);
  if (!outcome) raise(cause);
  *outcome = cause;
  return false;
}

/// Like `fail`, for an error that the C++ layer detects itself.
template <class... Values>
__attribute__((cold)) bool refuse(error *outcome, pinned_status_t status, const char *format, Values... values) {
  char message[256];
  std::snprintf(message, sizeof message, format, values...);
  return fail(outcome, status, message, 0);
}

} // namespace detail

/// Reports the status of a C call that has just returned, in the same way as the methods. Returns whether it succeeded.
inline bool check(pinned_status_t status, error *outcome = nullptr) {
  if (status != PINNED_OK) return detail::fail(outcome, status, pinned_last_error(), pinned_last_cuda_error());
  if (outcome) outcome->clear();
  return true;
}

} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
