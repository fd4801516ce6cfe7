// The PyTorch adapter's installation, limits, statistics and life in a process.
#include "installed.hpp"

#include <unistd.h>

TEST(installing_twice_needs_the_same_settings, CUDA) {
  const auto limited = [](pinned_pool_config_t &config) { config.max_bytes = 64 * MiB; };
  at::HostAllocator *const first = &installed(limited);
  CHECK(first != &replaced() && first == &installed(limited));
  pinned_pool_config_t from_braces{};
  limited(from_braces);
  pinned::pytorch::install(from_braces);
  CHECK(throws<c10::Error>([] { installed(); }, "already, with other settings"));
}

TEST(a_refused_installation_changes_nothing, CUDA) {
  CHECK(throws<c10::ValueError>([] { installed([](auto &config) { config.struct_size = 8; }); }, "PINNED_INIT"));
  const auto contradictory = [](pinned_pool_config_t &config) {
    config.initial_bytes = 8 * MiB, config.max_bytes = MiB;
  };
  CHECK(throws<c10::Error>([&] { installed(contradictory); }, "max_bytes"));
  at::setHostAllocator(at::kCUDA, &replaced(), 2);
  CHECK(throws<c10::Error>([] { installed([](auto &config) { config.initial_bytes = 8 * MiB; }); }, "higher priority"));
  CHECK(at::getHostAllocator(at::kCUDA) == &replaced());
  CHECK_EQ(process_stats().held_bytes, 0);
}

TEST(a_pytorch_without_cuda_is_refused, ANY) {
  at::setHostAllocator(at::kCUDA, nullptr, 0);
  CHECK(throws<c10::Error>([] { installed(); }, "libtorch_cuda"));
}

TEST(installing_does_not_start_cuda, SIMS) {
  auto &allocator = installed();
  CHECK_EQ(allocator.get_stats().allocated_bytes.current, 0);
  allocator.empty_cache();
  CHECK(!allocator.allocate(0));
  CHECK_EQ(sim::count("cu"), 0);
  passes_in_child([&] { CHECK(allocator.allocate(MiB)); });
}

TEST(without_a_gpu_no_memory_is_passed_off_as_pinned, NONE) {
  CHECK(throws<c10::Error>([] { installed().allocate(MiB); }, "GPU"));
}

TEST(the_raw_interface_works, CUDA) {
  auto &allocator = installed();
  void *block = allocator.raw_allocate(MiB);
  CHECK_EQ(query(block).size, MiB);
  allocator.raw_deallocate(block);
  CHECK_EQ(process_stats().in_use_bytes, 0);
}

TEST(a_full_pool_waits_for_the_gpu_but_not_for_live_tensors, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed([](auto &config) { config.max_bytes = 16 * MiB; });
  at::DataPtr data = allocator.allocate(12 * MiB);
  for (size_t size : {12 * MiB, 17 * MiB, SIZE_MAX})
    CHECK(throws<c10::OutOfMemoryError>([&] { allocator.allocate(size); }, "out of pinned host memory"));
  CHECK(record(allocator, data, lane));
  lane.hold_up();
  data.clear();
  const ResumeSoon resume(lane);
  CHECK(allocator.allocate(12 * MiB) && resume.happened());
}

TEST(a_full_pool_waits_for_a_tensor_that_is_dropped_meanwhile, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed([](auto &config) { config.max_bytes = 16 * MiB; });
  // The drop has to fall in the request's first short wait, which a busy machine can miss.
  CHECK(eventually([&] {
    at::DataPtr data = allocator.allocate(12 * MiB);
    CHECK(record(allocator, data, lane));
    lane.hold_up();
    const uint64_t waits = process_stats().waits;
    auto refused =
        std::async(std::launch::async, throws<c10::OutOfMemoryError>, [&] { allocator.allocate(12 * MiB); }, "pinned");
    CHECK(eventually([&] { return process_stats().waits > waits; }));
    data.clear();
    std::this_thread::sleep_for(100ms);
    lane.finish();
    return !refused.get();
  }));
}

// Giving registered memory back would wait for running kernels.
TEST(idle_memory_stays_if_it_cannot_make_room, CUDA) {
  auto &allocator = installed([](auto &config) {
    config.max_bytes = 64 * MiB;
    config.backing = PINNED_BACKING_REGISTERED;
  });
  const at::DataPtr kept = allocator.allocate(32 * MiB);
  allocator.allocate(30 * MiB);
  const uint64_t held = process_stats().held_bytes;
  CHECK(throws<c10::OutOfMemoryError>([&] { allocator.allocate(40 * MiB); }, "out of pinned host memory"));
  CHECK_EQ(process_stats().held_bytes, held);
}

TEST(idle_registered_memory_makes_room_for_a_larger_tensor, CUDA) {
  auto &allocator = installed([](auto &config) {
    config.max_bytes = 64 * MiB;
    config.backing = PINNED_BACKING_REGISTERED;
  });
  for (size_t size : {30 * MiB, 60 * MiB}) CHECK(allocator.allocate(size));
}

TEST(statistics_follow_the_pool_and_restart, CUDA) {
  replaced().stats.allocated_bytes.increase(MiB);
  auto &allocator = installed();
  at::DataPtr kept = allocator.allocate(16 * MiB);
  allocator.allocate(32 * MiB);
  allocator.allocate(32 * MiB);
  at::HostStats stats = allocator.get_stats();
  const auto is = [](const at::Stat &figure, size_t current, size_t peak, size_t allocated, size_t freed) {
    return std::vector<size_t>{current, peak, allocated, freed} ==
           std::vector<size_t>{size_t(figure.current), size_t(figure.peak), size_t(figure.allocated),
                               size_t(figure.freed)};
  };
  CHECK_EQ(process_stats().held_bytes, 48 * MiB);
  CHECK(is(stats.active_requests, 1, 2, 3, 2));
  CHECK(is(stats.active_bytes, 16 * MiB, 48 * MiB, 80 * MiB, 64 * MiB));
  CHECK(is(stats.allocated_bytes, 49 * MiB, 49 * MiB, 49 * MiB, 0));
  CHECK(is(stats.allocations, 2, 2, 2, 0));
  CHECK(stats.num_host_alloc == 2 && stats.host_alloc_time.count == 2 && stats.host_alloc_time.total > 0);

  allocator.empty_cache();
  stats = allocator.get_stats();
  CHECK(is(stats.allocated_bytes, 16 * MiB, 49 * MiB, 49 * MiB, 33 * MiB));
  CHECK(stats.num_host_free == 1 && stats.host_free_time.total > 0);

  allocator.reset_peak_stats();
  CHECK(is(allocator.get_stats().allocated_bytes, 16 * MiB, 16 * MiB, 49 * MiB, 33 * MiB));
  allocator.reset_accumulated_stats();
  kept.clear();
  stats = allocator.get_stats();
  CHECK(is(stats.active_requests, 0, 1, 0, 1));
  CHECK(is(stats.active_bytes, 0, 16 * MiB, 0, 16 * MiB));
  CHECK(is(stats.allocated_bytes, 16 * MiB, 16 * MiB, 0, 0));
  CHECK(stats.num_host_alloc == 0 && stats.num_host_free == 0 && stats.host_alloc_time.total == 0);
}

TEST(a_forked_child_reads_and_frees_while_threads_allocate, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  // The simulated driver's mapped memory would be inherited whatever the adapter asked for.
  auto &allocator = installed([](auto &config) { config.backing = PINNED_BACKING_REGISTERED; });
  at::DataPtr data = filled(allocator, MiB, 1);
  CHECK(record(allocator, data, lane));
  std::atomic<bool> done = false;
  on_threads(3, [&](int thread) {
    while (thread > 0 && !done) record(allocator, data, lane), allocator.get_stats(), allocator.allocate(KiB);
    for (int child = 0; thread == 0 && child < 20; child++)
      passes_in_child([&] {
        CHECK(holds(data.get(), MiB, 1));
        data.clear();
        CHECK(throws<c10::Error>([&] { allocator.allocate(KiB); }, "forked"));
        CHECK(throws<c10::Error>([&] { allocator.get_stats(); }, "forked"));
      });
    done = true;
  });
  CHECK(holds(data.get(), MiB, 1));
}

TEST(a_child_forked_while_the_statistics_are_read_does_not_hang, SIMS) {
  auto &allocator = installed();
  std::atomic<bool> done = false;
  on_threads(2, [&](int thread) {
    while (thread > 0 && !done) allocator.get_stats();
    for (int child = 0; thread == 0 && child < 50; child++)
      passes_in_child([&] { alarm(10), throws<c10::Error>([&] { allocator.get_stats(); }, "forked"); });
    done = true;
  });
}

TEST(threads_pass_tensors_to_each_other, CUDA) {
  CHECK(cu::use_gpu());
  Lane lanes[4];
  auto &allocator = installed();
  std::atomic<void *> passed = nullptr;
  on_threads(4, [&](int thread) {
    for (int round = 0; round < 2000; round++) {
      at::DataPtr data = allocator.allocate(KiB << round % 8);
      if (round % 2) CHECK(record(allocator, data, lanes[thread]));
      allocator.raw_deallocate(passed.exchange(data.release_context()));
    }
  });
  allocator.raw_deallocate(passed);
  CHECK(becomes_idle(allocator));
  CHECK_EQ(allocator.get_stats().active_requests.freed, 8000);
}
