// pinned::cccl_resource through CCCL's own wrappers. It is built against an old CCCL and a new one.
#include "cpp/expect.hpp"

#include <pinned/cccl.hpp>

using cuda::mr::device_accessible, cuda::mr::host_accessible;

#if CCCL_VERSION < 3001000
using SyncRef = cuda::mr::resource_ref<host_accessible, device_accessible>;
using StreamRef = cuda::mr::async_resource_ref<host_accessible, device_accessible>;
static void *take(SyncRef from, size_t bytes, size_t alignment) { return from.allocate(bytes, alignment); }
static void give(SyncRef to, void *block, size_t bytes, size_t alignment) { to.deallocate(block, bytes, alignment); }
static void *take_on(cu::Stream stream, StreamRef from, size_t bytes) { return from.allocate_async(bytes, 8, stream); }
static void give_on(cu::Stream stream, StreamRef to, void *block, size_t bytes) {
  to.deallocate_async(block, bytes, 8, stream);
}
#else
using SyncRef = cuda::mr::synchronous_resource_ref<host_accessible, device_accessible>;
using StreamRef = cuda::mr::resource_ref<host_accessible, device_accessible>;
static void *take(SyncRef from, size_t bytes, size_t alignment) { return from.allocate_sync(bytes, alignment); }
static void give(SyncRef to, void *block, size_t bytes, size_t alignment) {
  to.deallocate_sync(block, bytes, alignment);
}
static void *take_on(cu::Stream stream, StreamRef from, size_t bytes) { return from.allocate(stream, bytes, 8); }
static void give_on(cu::Stream stream, StreamRef to, void *block, size_t bytes) {
  to.deallocate(stream, block, bytes, 8);
}
#endif

TEST(a_resource_ref_gives_aligned_blocks_that_the_gpu_can_use, CUDA) {
  const pinned::pool pool;
  for (pinned::cccl_resource resource : {pinned::cccl_resource(), pinned::cccl_resource(pool)}) {
    for (size_t alignment : {size_t(1), 4 * KiB, MiB}) {
      void *spacer = take(resource, 300, 1), *block = take(resource, 1000, alignment);
      CHECK(is_aligned(block, alignment) && driver_has_pinned(block));
      round_trip(block, 1000);
      give(resource, block, 1000, alignment), give(resource, spacer, 300, 1);
    }
    CHECK(take(resource, 0, 1) == nullptr);
    give(resource, nullptr, 0, 1);
    THROWS(INVALID_ARGUMENT, "alignment is 24", take(resource, 1, 24));
  }
  CHECK(pool.stats().served_bytes > 0 && pinned::stats().in_use_blocks == 0);
}

TEST(the_gpu_gets_a_block_that_was_deallocated_on_its_stream, CUDA) {
  check_the_gpu_gets_a_dropped_block([](const pinned::pool &pool, Lane &lane) {
    pinned::cccl_resource resource(pool);
    void *block = take_on(lane, resource, 2 * MiB);
    send(lane, block);
    give_on(lane, resource, block, 2 * MiB);
    THROWS(EXHAUSTED, "waiting on the GPU", take_on(lane, resource, 1));
  });
}

TEST(resources_are_equal_if_their_pools_are, ANY) {
  const pinned::pool pool, other_pool;
  pinned::cccl_resource one(pool), same(pool), other(other_pool), plain, also_plain;
  CHECK(StreamRef(one) == StreamRef(same) && StreamRef(plain) == StreamRef(also_plain));
  CHECK(StreamRef(one) != StreamRef(other) && StreamRef(one) != StreamRef(plain));
}

TEST(memory_that_cuda_has_not_pinned_is_refused, ANY) {
  for (uint32_t backing : {PINNED_BACKING_OS_LOCKED, PINNED_BACKING_PAGEABLE}) {
    const Pool pool([&](auto &config) { set_backing(config, backing); });
    pinned::cccl_resource resource{pinned::pool_ref(pool)};
    THROWS(UNSUPPORTED, "kernels cannot use the pool's 100 bytes", take(resource, 100, 1));
    CHECK_EQ(pool.stats().in_use_blocks, 0);
  }
}

TEST(with_no_gpu_the_resource_gives_nothing, NONE) {
  pinned::cccl_resource resource;
  THROWS(NO_DRIVER, "", take(resource, 100, 1));
  check_nothing_is_held();
}

TEST(a_pool_that_falls_back_midway_is_refused_from_then_on, SIMS) {
  const Pool pool([](auto &config) { config.flags = PINNED_ALLOW_PAGEABLE; });
  pinned::cccl_resource resource{pinned::pool_ref(pool)};
  CHECK(driver_has_pinned(take(resource, 100, 1)));
  sim::fail("cuMem", cu::out_of_memory);
  THROWS(UNSUPPORTED, "without PINNED_ALLOW_PAGEABLE", take(resource, 64 * MiB, 1));
  sim::heal();
  CHECK_EQ(pool.stats().in_use_blocks, 1);
}
