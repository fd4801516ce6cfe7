// A cuda::mr resource, for CCCL and RMM. It needs CCCL's headers, so pinned.hpp leaves it out.
#ifndef PINNED_CCCL_HPP
#define PINNED_CCCL_HPP

#include "../pinned.hpp"

#include <cuda/memory_resource>
#include <cuda/version>

#if CCCL_VERSION < 3001000 && !defined(LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
#error "Before CCCL 3.1, cuda::mr needs -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE"
#endif

namespace pinned {
inline namespace PINNED_DETAIL_NAMESPACE {

/// Takes blocks from pinned_alloc, or from a pool, which must outlive every allocation call. Copies are equal, as are
/// all that use the same pool. Every block is usable by the CPU and by kernels at one address: memory that is not, as
/// with no GPU or from a pool that fell back to pageable memory, is refused. Create a pool with PINNED_DEVICE_MAP, so
/// that its blocks behave like cudaHostAlloc's in every CUDA call.
class cccl_resource {
public:
  cccl_resource() noexcept = default;
  explicit cccl_resource(pool_ref from) noexcept : source_(from) {}

  /// Returns null for 0 bytes. At a pool's limit it throws out_of_memory and does not wait.
  [[nodiscard]] void *allocate_sync(size_t bytes, size_t alignment = default_alignment) const {
    detail::owned<void, pinned_free> block(
        source_.allocate(bytes, alignment, PINNED_REQUIRE_CUDA | PINNED_DEVICE_MAP, nullptr));
    if (block.get() && query(block.get()).device_ptr != block.get())
      detail::refuse(nullptr, PINNED_ERR_UNSUPPORTED,
                     "kernels cannot use the pool's %zu bytes at their host address; make it with PINNED_DEVICE_MAP, "
                     "PINNED_REQUIRE_CUDA and a backing that CUDA pins, and without PINNED_ALLOW_PAGEABLE",
                     bytes);
    return block.detach();
  }
  /// Calls pinned_free. The GPU's uses must have ended, as CCCL requires, or have been recorded.
  void deallocate_sync(void *block, size_t, size_t = default_alignment) const noexcept { pinned_free(block); }

  /// The block is ready at once, for the CPU and for any stream.
  [[nodiscard]] void *allocate(cuda::stream_ref, size_t bytes, size_t alignment = default_alignment) const {
    return allocate_sync(bytes, alignment);
  }
  /// Calls pinned_free_after, so it never waits for the GPU. If the stream cannot be tracked, the block is quarantined.
  void deallocate(cuda::stream_ref stream, void *block, size_t, size_t = default_alignment) const noexcept {
    pinned_free_after(block, stream.get());
  }

#if CCCL_VERSION < 3001000
  // The same four calls, under their names in older CCCL releases.
  [[nodiscard]] void *allocate(size_t bytes, size_t alignment = default_alignment) const {
    return allocate_sync(bytes, alignment);
  }
  void deallocate(void *block, size_t bytes, size_t alignment = default_alignment) const noexcept {
    deallocate_sync(block, bytes, alignment);
  }
  [[nodiscard]] void *allocate_async(size_t bytes, size_t alignment, cuda::stream_ref stream) const {
    return allocate(stream, bytes, alignment);
  }
  void deallocate_async(void *block, size_t bytes, size_t alignment, cuda::stream_ref stream) const noexcept {
    deallocate(stream, block, bytes, alignment);
  }
#elif CCCL_VERSION >= 3002000
  /// The properties that cuda::make_buffer gives a buffer of this resource.
  using default_queries = cuda::mr::properties_list<cuda::mr::host_accessible, cuda::mr::device_accessible>;
#endif

  bool operator==(const cccl_resource &other) const noexcept { return source_ == other.source_; }
  bool operator!=(const cccl_resource &other) const noexcept { return !(*this == other); }
  friend constexpr void get_property(const cccl_resource &, cuda::mr::host_accessible) noexcept {}
  friend constexpr void get_property(const cccl_resource &, cuda::mr::device_accessible) noexcept {}

private:
  static constexpr size_t default_alignment = 256;

  detail::source source_;
};

// Before CCCL 3.1 this concept is the synchronous one, and later it includes that.
static_assert(cuda::mr::resource_with<cccl_resource, cuda::mr::host_accessible, cuda::mr::device_accessible>);
#if CCCL_VERSION < 3001000
static_assert(cuda::mr::async_resource_with<cccl_resource, cuda::mr::host_accessible, cuda::mr::device_accessible>);
#endif

} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
