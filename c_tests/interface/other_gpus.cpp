// GPUs that differ from the usual ones in ways that the driver's documentation allows.
#include "support/gpu.hpp"

#include <sys/mman.h>

TEST(a_gpu_whose_unpinning_does_not_wait_is_synchronized, SIMS) {
  setenv("SIM_HOST_PAGE_TABLES", "1", 1);
  CHECK(cu::use_gpu());
  Lane lane;
  char *block = allocate(MiB);
  lane.hold_up();
  lane.upload(block, MiB);
  const ResumeSoon resume(lane);
  OK(pinned_free_sync(block));
  CHECK(resume.happened() && !lane.is_busy());
}

TEST(a_read_only_mapping_needs_its_flag_even_where_the_driver_takes_it, SIMS) {
  setenv("SIM_HOST_PAGE_TABLES", "1", 1);
  void *memory = mmap(nullptr, MiB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REFUSED(pinned_register(memory, MiB, 0), INVALID_ARGUMENT, "PINNED_READ_ONLY");
  OK(pinned_register(memory, MiB, PINNED_READ_ONLY));
}

TEST(a_gpu_that_cannot_use_mapped_memory_gets_registered_memory, SIM) {
  setenv("SIM_MAPS_HOST", "0", 1);
  CHECK_EQ(query(allocate(1)).backing, PINNED_BACKING_REGISTERED);
}

TEST(every_fault_that_ends_a_context_ends_a_wait, SIM) {
  CHECK(cu::use_gpu());
  const Lane lane;
  for (int code : {226, 700, 719, 721, 810, 911}) {
    in_case(std::to_string(code));
    const Pool pool([](auto &config) { config.block_size = MiB, config.max_blocks = 2; });
    void *kept = pool.acquire(1), *block = pool.acquire(1);
    sim::fail("cuEventRecord", code);
    REFUSED(pinned_free_after(block, lane), CUDA, "quarantined");
    sim::heal();
    REFUSED(acquire_within(pool, 1, 5'000'000, &block), CUDA, "the GPU has failed");
    pool.release(kept);
  }
}
