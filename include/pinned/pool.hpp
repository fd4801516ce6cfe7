// A pool, and the reference to one that buffers, allocators and resources take.
#ifndef PINNED_POOL_HPP
#define PINNED_POOL_HPP

#include "detail.hpp"

namespace pinned {
inline namespace PINNED_DETAIL_NAMESPACE {

/// Its destructor is `destroy`, which WAITS for running kernels if registered or host-alloc memory is freed. Blocks
/// that are still in use stay valid, so a buffer or a container may outlive its pool. If other code will see its
/// blocks, set PINNED_DEVICE_MAP; see pinned_pool_create.
class pool {
public:
  /// A pool of mixed sizes with no limit of its own.
  pool() : pool(pinned_pool_config_t{}) {}
  explicit pool(pinned_pool_config_t config, error *outcome = nullptr) {
    pinned_pool_t *made = nullptr;
    config = detail::sized(config);
    check(pinned_pool_create(&config, &made), outcome);
    handle_ = handle(made);
  }

  /// Takes ownership of a handle. Null creates an empty object, to assign to later.
  static pool adopt(pinned_pool_t *raw) noexcept { return pool(handle(raw)); }
  pinned_pool_t *get() const noexcept { return handle_.get(); }
  [[nodiscard]] pinned_pool_t *detach() noexcept { return handle_.detach(); }

  void reserve(size_t bytes, error *outcome = nullptr) const { check(pinned_pool_reserve(get(), bytes), outcome); }
  /// Returns the number of bytes freed. It may WAIT for kernels.
  size_t trim(size_t keep_bytes = 0, error *outcome = nullptr) const {
    size_t released = 0;
    check(pinned_pool_trim(get(), keep_bytes, &released), outcome);
    return released;
  }
  /// It may WAIT for kernels.
  void invalidate(error *outcome = nullptr) const { check(pinned_pool_invalidate(get()), outcome); }
  void close(error *outcome = nullptr) const { check(pinned_pool_close(get()), outcome); }
  pinned_stats_t stats(error *outcome = nullptr) const {
    pinned_stats_t snapshot = PINNED_INIT(pinned_stats_t);
    check(pinned_pool_stats(get(), &snapshot), outcome);
    return snapshot;
  }
  void reset_peaks(error *outcome = nullptr) const { check(pinned_pool_reset_peaks(get()), outcome); }
  /// Leaves it empty, even if it fails.
  void destroy(error *outcome = nullptr) { check(pinned_pool_destroy(detach()), outcome); }

private:
  using handle = detail::owned<pinned_pool_t, pinned_pool_destroy>;
  explicit pool(handle made) noexcept : handle_(std::move(made)) {}

  handle handle_;
};

/// Refers to a pool without owning it, and stays valid when the pool is moved. The pool must outlive every allocation
/// call.
class pool_ref {
public:
  pool_ref(const pool &owner) noexcept : handle_(owner.get()) {}
  pool_ref(const pool &&) = delete;
  explicit pool_ref(pinned_pool_t *raw) noexcept : handle_(raw) {}

  pinned_pool_t *get() const noexcept { return handle_; }

private:
  pinned_pool_t *handle_;
};

namespace detail {

/// Where an allocator or a resource gets its blocks. An empty pool object is refused, and is not treated as the default
/// pool.
class source {
public:
  source() noexcept = default;
  explicit source(pool_ref from) noexcept : pool_(from.get()), is_default_(false) {}

  /// A pool has its own flags, so `default_flags` are for pinned_alloc alone.
  void *allocate(size_t bytes, size_t alignment, uint32_t default_flags, error *outcome) const {
    void *block = nullptr;
    check(is_default_ ? alloc(bytes, alignment, default_flags, &block) : acquire(bytes, alignment, &block), outcome);
    return block;
  }

  bool operator==(const source &other) const noexcept {
    return pool_ == other.pool_ && is_default_ == other.is_default_;
  }

private:
  /// Whether every block has this alignment, so that the faster calls without options suffice.
  static bool is_given(size_t alignment) noexcept { return alignment <= 256 && (alignment & (alignment - 1)) == 0; }

  static pinned_status_t alloc(size_t bytes, size_t alignment, uint32_t flags, void **block) noexcept {
    if (is_given(alignment)) return pinned_alloc(bytes, flags, block);
    pinned_alloc_options_t options = PINNED_INIT(pinned_alloc_options_t);
    options.alignment = alignment;
    options.flags = flags;
    return pinned_alloc_with(bytes, &options, block);
  }

  pinned_status_t acquire(size_t bytes, size_t alignment, void **block) const noexcept {
    if (is_given(alignment)) return pinned_pool_acquire(pool_, bytes, block);
    pinned_acquire_options_t options = PINNED_INIT(pinned_acquire_options_t);
    options.alignment = alignment;
    return pinned_pool_acquire_with(pool_, bytes, &options, block);
  }

  pinned_pool_t *pool_ = nullptr;
  bool is_default_ = true;
};

} // namespace detail
} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
