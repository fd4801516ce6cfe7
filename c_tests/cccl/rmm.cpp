// pinned::cccl_resource under RMM, and its example in docs/cpp.md. The CUDA runtime does not start on the simulated
// driver, so RMM's containers and its pool need a GPU.
#include "cpp/expect.hpp"

#include "manual/rmm.inc"

#include <rmm/mr/failure_callback_resource_adaptor.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>

TEST(an_any_resource_and_its_copy_free_each_others_blocks, CUDA) {
  const pinned::pool pool;
  cuda::mr::any_resource<cuda::mr::host_accessible, cuda::mr::device_accessible> first = pinned::cccl_resource(pool);
  auto second = first;
  void *block = first.allocate_sync(100, 8);
  CHECK(first == second && pool.stats().requested_bytes == 100);
  second.deallocate_sync(block, 100, 8);
  CHECK_EQ(pool.stats().in_use_blocks, 0);
}

TEST(the_gpu_gets_a_block_that_an_rmm_adaptor_deallocated, CUDA) {
  check_the_gpu_gets_a_dropped_block([](const pinned::pool &pool, Lane &lane) {
    rmm::mr::statistics_resource_adaptor counted{pinned::cccl_resource(pool)};
    rmm::device_async_resource_ref resource = counted;
    void *block = resource.allocate(lane.stream, 2 * MiB, 256);
    send(lane, block);
    resource.deallocate(lane.stream, block, 2 * MiB, 256);
    CHECK(counted.get_bytes_counter().peak == 2 * MiB && counted.get_bytes_counter().value == 0);
  });
}

TEST(rmms_failure_callback_can_make_room_and_retry, CUDA) {
  CHECK(cu::use_gpu());
  const Lane lane;
  const pinned::pool pool(limited_to(2 * MiB));
  pinned::buffer<char> hog(pool, 2 * MiB);
  const auto make_room = [&](size_t, void *) { return !pinned::buffer<char>(std::move(hog)).empty(); };
  rmm::mr::failure_callback_resource_adaptor<pinned::out_of_memory> retrying(pinned::cccl_resource(pool), make_room,
                                                                             nullptr);
  void *block = retrying.allocate(lane.stream, 2 * MiB, 256);
  CHECK(hog.empty());
  THROWS(EXHAUSTED, "max_bytes", retrying.allocate(lane.stream, 1, 256));
  retrying.deallocate(lane.stream, block, 2 * MiB, 256);
}

TEST(the_manuals_rmm_vector_is_not_reused_under_its_copy, GPU) {
  constexpr size_t count = MiB / sizeof(float);
  CHECK(cu::use_gpu());
  Lane lane;
  const pinned::pool pool;
  float *device = reinterpret_cast<float *>(lane.buffer);
  // The runtimes start here, as that may wait for kernels.
  send_ones(pool, device, count, lane.stream);
  write_gpu(lane, Bytes(MiB));
  pool.reserve(4 * MiB);
  CHECK_EQ(pool.stats().pending_bytes, 0);

  lane.hold_up();
  send_ones(pool, device, count, lane.stream);
  CHECK(lane.is_busy() && pool.stats().pending_bytes == MiB);
  fill(pinned::buffer<char>(pool, MiB).data(), MiB, 2);
  lane.finish();
  const std::vector<float> ones(count, 1);
  CHECK(std::memcmp(read_gpu(lane, device, MiB).data(), ones.data(), MiB) == 0);
}

TEST(rmms_pool_and_buffer_work_on_our_memory, GPU) {
  CHECK(cu::use_gpu());
  Lane lane;
  {
    rmm::mr::pool_memory_resource carved(pinned::cccl_resource(), 8 * MiB);
    const Bytes sent = pattern_of(MiB, 1);
    rmm::device_buffer buffer(sent.data(), MiB, lane.stream, carved);
    buffer.resize(2 * MiB, lane.stream);
    CU(StreamSynchronize(lane));
    CHECK(holds(buffer.data(), MiB, 1) && pinned::query(buffer.data()).size == 8 * MiB);
  }
  CHECK_EQ(pinned::stats().in_use_blocks, 0);
}
