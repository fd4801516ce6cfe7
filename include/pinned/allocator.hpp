// Pinned memory for the standard containers.
//
// Both classes take blocks from pinned_alloc, or from a pool. At a pool's limit they throw out_of_memory and do not
// wait. They free with pinned_free, so the GPU's uses must have been recorded or have ended, and freeing WAITS for
// running kernels only to free a dedicated region. A container may be destroyed after its pool, but not grow.
#ifndef PINNED_ALLOCATOR_HPP
#define PINNED_ALLOCATOR_HPP

#include "pool.hpp"

#include <memory_resource>

namespace pinned {
inline namespace PINNED_DETAIL_NAMESPACE {

/// Two allocators are equal if they use the same pool. A container that is moved or swapped takes its pool along, so
/// its elements stay where a copy in flight expects them. Copy assignment keeps the destination's pool.
template <class T> class allocator {
public:
  using value_type = T;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  allocator() noexcept = default;
  explicit allocator(pool_ref from) noexcept : source_(from) {}
  template <class Other> allocator(const allocator<Other> &other) noexcept : source_(other.source_) {}

  [[nodiscard]] T *allocate(size_t count, error *outcome = nullptr) const {
    if (!detail::countable<T>(count, outcome)) return nullptr;
    return static_cast<T *>(source_.allocate(count * sizeof(T), alignof(T), 0, outcome));
  }
  void deallocate(T *block, size_t) const noexcept { pinned_free(const_cast<std::remove_cv_t<T> *>(block)); }

  template <class Other> bool operator==(const allocator<Other> &other) const noexcept {
    return source_ == other.source_;
  }
  template <class Other> bool operator!=(const allocator<Other> &other) const noexcept { return !(*this == other); }

private:
  template <class> friend class allocator;

  detail::source source_;
};

/// Like the standard pool resources, it equals only itself, and must outlive the containers that use it.
class memory_resource final : public std::pmr::memory_resource {
public:
  memory_resource() noexcept = default;
  explicit memory_resource(pool_ref from) noexcept : source_(from) {}

private:
  // The standard promises a pointer that is not null, even for no bytes.
  void *do_allocate(size_t bytes, size_t alignment) override {
    return source_.allocate(bytes ? bytes : 1, alignment, 0, nullptr);
  }
  void do_deallocate(void *block, size_t, size_t) override { pinned_free(block); }
  bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override { return this == &other; }

  detail::source source_;
};

} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
