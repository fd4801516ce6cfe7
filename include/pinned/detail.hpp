// What the owners have in common. The names here are not part of the API, but the public methods of `owned_array` are.
#ifndef PINNED_DETAIL_HPP
#define PINNED_DETAIL_HPP

#include "error.hpp"

#include <cstdint>
#include <type_traits>
#include <utility>

namespace pinned {
inline namespace PINNED_DETAIL_NAMESPACE {
namespace detail {

/// Sets `struct_size`, so that options can be initialised with {}.
template <class Options> Options sized(Options options) noexcept {
  if (options.struct_size == 0) options.struct_size = sizeof options;
  return options;
}

/// Checks that the size of `count` elements does not overflow.
template <class T> bool countable(size_t count, error *outcome) {
  return count <= SIZE_MAX / sizeof(T) ||
         refuse(outcome, PINNED_ERR_TOO_LARGE,
                "%zu elements of %zu bytes overflow size_t; check how the count was computed", count, sizeof(T));
}

/// Checks that `address` is null or in memory of this PINNED_KIND_*, and fills `info`.
inline bool query_as(uint32_t kind, const void *address, pinned_info_t *info, error *outcome) {
  if (!check(address ? pinned_query(address, info) : PINNED_OK, outcome)) return false;
  return !address || info->kind == kind ||
         refuse(outcome, PINNED_ERR_INVALID_ARGUMENT, "%p is in %s", address,
                kind == PINNED_KIND_BLOCK ? "a registration; adopt it as a pinned::registration"
                                          : "a block; adopt it as a pinned::buffer");
}

/// Checks that the `bytes` at `base` can be owned as `count` elements at `address`.
template <class T> bool adoptable(const void *address, size_t count, const void *base, size_t bytes, error *outcome) {
  if (address != base)
    return refuse(outcome, PINNED_ERR_INNER_POINTER, "%p is inside the memory at %p; adopt its start", address, base);
  if (reinterpret_cast<uintptr_t>(address) % alignof(T) != 0)
    return refuse(outcome, PINNED_ERR_INVALID_ARGUMENT,
                  "%p is not aligned to the %zu bytes that the element type needs; allocate it with that alignment",
                  address, alignof(T));
  if (count > bytes / sizeof(T))
    return refuse(outcome, PINNED_ERR_INVALID_ARGUMENT,
                  "%zu elements of %zu bytes do not fit in the %zu bytes at %p; adopt fewer", count, sizeof(T), bytes,
                  address);
  return true;
}

template <class T, auto End> class owned {
public:
  owned() noexcept = default;
  explicit owned(T *ptr) noexcept : ptr_(ptr) {}
  owned(owned &&other) noexcept : ptr_(other.detach()) {}
  owned &operator=(owned &&other) noexcept {
    const owned previous(std::exchange(ptr_, other.detach()));
    return *this;
  }
  ~owned() {
    if (ptr_) End(ptr_);
  }

  T *get() const noexcept { return ptr_; }
  T *detach() noexcept { return std::exchange(ptr_, nullptr); }

private:
  T *ptr_ = nullptr;
};

template <class T, auto Free> class owned_array {
  static_assert(std::is_trivially_copyable_v<T>,
                "a buffer's elements are copied as bytes and never constructed, so they must be trivially copyable");
  static_assert(!std::is_const_v<T> && !std::is_volatile_v<T>, "a buffer's elements must not be const or volatile");

public:
  using value_type = T;

  /// Null if it owns no memory, as when it was made with no elements.
  T *data() noexcept { return memory_.get(); }
  const T *data() const noexcept { return memory_.get(); }
  size_t size() const noexcept { return data() ? count_ : 0; }
  size_t size_bytes() const noexcept { return size() * sizeof(T); }
  bool empty() const noexcept { return size() == 0; }
  /// Leaves it empty. The caller frees the memory.
  [[nodiscard]] T *detach() noexcept { return memory_.detach(); }

protected:
  owned_array() noexcept = default;
  owned_array(owned_array &&) noexcept = default;
  owned_array &operator=(owned_array &&) noexcept = default;
  ~owned_array() = default;

  void own(void *memory, size_t count) noexcept { memory_ = owned<T, Free>(static_cast<T *>(memory)), count_ = count; }

private:
  owned<T, Free> memory_;
  size_t count_ = 0;
};

} // namespace detail
} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
