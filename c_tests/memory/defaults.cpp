// Which backing a request gets when it names none, and what stands in when the driver refuses that.
#include "support/gpu.hpp"

#include <sys/resource.h>
#include <unistd.h>

namespace {

void for_other_code(pinned_pool_config_t &config) { config.flags = PINNED_DEVICE_MAP; }
void of_slots(pinned_pool_config_t &config) { config.block_size = 64 * KiB; }

uint32_t backing_from(const Pool &pool, size_t size = 4 * KiB) {
  char *block = pool.acquire(size);
  round_trip(block, size);
  const uint32_t backing = query(block).backing;
  pool.release(block);
  return backing;
}

uint32_t backing_of_allocation(size_t size, uint32_t flags = 0) {
  char *block = allocate(size, flags);
  const uint32_t backing = query(block).backing;
  OK(pinned_free(block));
  return backing;
}

void with_variable(const char *value, const std::function<void()> &body) {
  in_case(value);
  passes_in_child([&] { setenv("PINNED_BACKING", value, 1), body(); });
}

} // namespace

TEST(memory_that_other_code_sees_is_registered, CUDA) {
  for (size_t size : {size_t{1}, 6 * MiB, 256 * MiB}) {
    CHECK_EQ(backing_of_allocation(size), PINNED_BACKING_REGISTERED);
    CHECK_EQ(backing_from(Pool(for_other_code), size), PINNED_BACKING_REGISTERED);
  }
  CHECK_EQ(backing_from(Pool()), default_backing());
}

TEST(memory_that_other_code_sees_is_aligned_for_a_texture, ANY) {
  const Pool pool(for_other_code);
  std::vector<char *> blocks;
  for (size_t size = 1; size < 5000; size += 111) blocks.insert(blocks.end(), {allocate(size), pool.acquire(size)});
  for (char *block : blocks) {
    CHECK_EQ(uintptr_t(block) % 512, 0);
    OK(pinned_free(block));
  }
}

TEST(slots_are_registered_unless_a_release_has_to_give_them_back, MODERN) {
  CHECK_EQ(backing_from(Pool(of_slots)), PINNED_BACKING_REGISTERED);
  CHECK_EQ(backing_from(Pool([](auto &it) { of_slots(it), it.keep_bytes = MiB; })), PINNED_BACKING_MAPPED);
  CHECK_EQ(backing_from(Pool(of_slots), 4 * MiB), PINNED_BACKING_MAPPED);
  CHECK_EQ(backing_from(Pool([](auto &it) { of_slots(it), for_other_code(it); }), 4 * MiB), PINNED_BACKING_REGISTERED);
}

TEST(where_registered_memory_has_another_address_other_code_gets_host_alloc_memory, SIMS) {
  setenv("SIM_SAME_ADDRESS", "0", 1);
  const Pool pool(for_other_code);
  for (char *block : {allocate(100), allocate(256 * MiB), pool.acquire(100)}) {
    CHECK_EQ(query(block).backing, PINNED_BACKING_HOST_ALLOC);
    CHECK(query(block).device_ptr == block);
    OK(pinned_free(block));
  }
}

TEST(the_variable_says_what_auto_means, MODERN) {
  const std::pair<const char *, uint32_t> values[] = {{"mapped", PINNED_BACKING_MAPPED},
                                                      {"Registered", PINNED_BACKING_REGISTERED},
                                                      {"host-alloc", PINNED_BACKING_HOST_ALLOC},
                                                      {"pageable", PINNED_BACKING_PAGEABLE}};
  for (const auto &value : values)
    with_variable(value.first, [&] {
      CHECK_EQ(backing_of_allocation(4 * KiB), value.second);
      CHECK_EQ(backing_from(Pool()), value.second);
      CHECK_EQ(backing_from(Pool(of_slots)), value.second);
      CHECK_EQ(backing_from(Pool([](auto &it) { it.backing = PINNED_BACKING_REGISTERED; })), PINNED_BACKING_REGISTERED);
      CHECK_EQ(backing_of_allocation(4 * KiB, PINNED_WRITE_COMBINED), PINNED_BACKING_HOST_ALLOC);
    });
  with_variable("auto", [] { CHECK_EQ(backing_of_allocation(4 * KiB), PINNED_BACKING_REGISTERED); });
  with_variable("host-alloc", [] { CHECK_EQ(backing_of_allocation(1, PINNED_SHAREABLE), PINNED_BACKING_REGISTERED); });
  with_variable("os-locked", [] { REFUSED(try_allocate(1, [](auto &) {}), INVALID_ARGUMENT, "PINNED_BACKING is"); });
}

TEST(with_mapped_by_the_variable_no_context_is_made_and_idle_memory_goes_at_a_release, MODERN) {
  setenv("PINNED_BACKING", "mapped", 1);
  std::vector<char *> blocks(8);
  for (char *&block : blocks) block = allocate(64 * MiB, PINNED_DEVICE_MAP);
  for (char *block : blocks) OK(pinned_free(block));
  CHECK_EQ(process_stats().held_bytes, 256 * MiB);
  unsigned flags = 0;
  int active = 1;
  CU(DevicePrimaryCtxGetState(0, &flags, &active));
  CHECK(!active);
  CHECK_EQ(backing_from(Pool(for_other_code)), PINNED_BACKING_MAPPED);
  CHECK_EQ(backing_of_allocation(256 * MiB), PINNED_BACKING_REGISTERED);
}

TEST(the_off_switch_leaves_cuda_alone_unless_a_request_needs_it, SIMS) {
  setenv("PINNED_BACKING", "pageable", 1);
  for (size_t size : {size_t{100}, 256 * MiB}) CHECK_EQ(backing_of_allocation(size), PINNED_BACKING_PAGEABLE);
  CHECK_EQ(sim::count("cu"), 0);
  for (uint32_t flags : {PINNED_DEVICE_MAP, PINNED_REQUIRE_CUDA}) {
    CHECK_EQ(backing_of_allocation(100, flags), PINNED_BACKING_REGISTERED);
    CHECK_EQ(backing_of_allocation(100), PINNED_BACKING_PAGEABLE);
  }
  pinned_copier_t *copier = nullptr;
  const size_t before = sim::count("pinned_bytes");
  OK(pinned_copier_create(nullptr, &copier));
  CHECK_EQ(sim::count("pinned_bytes") - before, 64 * MiB);
  OK(pinned_copier_destroy(copier));
}

TEST(a_forked_child_reads_pooled_blocks_and_fork_copies_none, ANY) {
  const Pool other_code(for_other_code), slots(of_slots);
  const std::pair<char *, size_t> blocks[] = {{allocate(100), 100},
                                              {allocate(200 * MiB), 200 * MiB},
                                              {other_code.acquire(256 * MiB), 256 * MiB},
                                              {slots.acquire(1), 64 * KiB}};
  for (auto [block, size] : blocks) fill(block, size, size);
  // Private pages are what `fork` has to copy once they are pinned.
  if (has_cuda()) CHECK_LE(456 * MiB, process_bytes("RssShmem"));
  passes_in_child([&] {
    for (auto [block, size] : blocks) CHECK(holds(block, size, size));
    std::_Exit(0);
  });
  for (auto [block, size] : blocks) OK(pinned_free(block));
}

TEST(the_default_pool_needs_no_descriptor_and_no_file, CUDA) {
  OK(pinned_free(allocate(1)));
  const rlimit none = {0, RLIM_INFINITY};
  CHECK(setrlimit(RLIMIT_FSIZE, &none) == 0);
  os::fail("memfd_create", sim::for_good);
  const size_t descriptors = entries_of("/proc/self/fd");
  CHECK_EQ(backing_of_allocation(8 * MiB), PINNED_BACKING_REGISTERED);
  CHECK_EQ(entries_of("/proc/self/fd"), descriptors);
}

TEST(mapped_memory_that_is_refused_at_any_step_with_any_code_gives_way_to_registered_memory, SIM) {
  for (const char *call : {"cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess"})
    for (int code : {1, cu::out_of_memory, cu::not_supported, cu::unknown})
      for (uint32_t flags : {0, PINNED_ALLOW_PAGEABLE}) {
        in_case(call + (" giving " + std::to_string(code)));
        const Pool pool([&](auto &it) { it.flags = flags; });
        sim::fail(call, code);
        CHECK_EQ(backing_from(pool), PINNED_BACKING_REGISTERED);
        OK(pinned_pool_reserve(pool, 8 * MiB));
        CHECK(try_create([](auto &it) { it.backing = PINNED_BACKING_MAPPED, it.initial_bytes = MiB; }) != PINNED_OK);
        CHECK_EQ(pinned_last_cuda_error(), code);
        sim::heal();
        // A refusal that may pass does not cost the pool its backing.
        CHECK_EQ(backing_from(pool, 16 * MiB),
                 code == cu::not_supported ? PINNED_BACKING_REGISTERED : PINNED_BACKING_MAPPED);
      }
  check_nothing_is_held();
}

TEST(registered_memory_that_a_sandbox_refuses_gives_way_to_host_alloc_memory, SIMS) {
  constexpr int invalid_value = 1, operating_system = 304;
  for (int code : {invalid_value, operating_system, cu::not_supported}) {
    sim::fail("cuMemHostRegister", code);
    for (size_t size : {4 * KiB, 256 * MiB}) CHECK_EQ(backing_of_allocation(size), PINNED_BACKING_HOST_ALLOC);
    CHECK_EQ(backing_from(Pool(of_slots)), PINNED_BACKING_HOST_ALLOC);
    OK(pinned_trim(0, nullptr));
  }
}

TEST(the_default_pool_grows_during_a_capture_without_ruining_it, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  cu::Handle graph = nullptr;
  CU(StreamBeginCapture(lane, 0));
  char *block = allocate(8 * MiB);
  lane.upload(block, MiB);
  on_threads(1, [](int) { OK(pinned_free(allocate(16 * MiB))); });
  CU(StreamEndCapture(lane, &graph));
  CU(GraphDestroy(graph));
  OK(pinned_free(block));
}

TEST(a_pool_takes_addresses_in_proportion_to_its_use, NO_GPU) {
  {
    const Pool first;
    first.release(first.acquire(1));
  }
  const size_t before = process_bytes("VmSize");
  std::vector<std::unique_ptr<Pool>> pools(50);
  for (auto &pool : pools) pool = std::make_unique<Pool>(), pool->release(pool->acquire(KiB));
  CHECK_LE(process_bytes("VmSize") - before, pools.size() * 80 * MiB);
}

TEST(under_an_address_limit_the_program_keeps_its_addresses, NO_GPU) {
  const size_t limit = process_bytes("VmSize") + 4 * GiB;
  const rlimit addresses = {limit, limit};
  CHECK(setrlimit(RLIMIT_AS, &addresses) == 0);
  const Pool pool([](auto &it) { it.flags = PINNED_ALLOW_PAGEABLE; });
  for (size_t size : {KiB, 200 * MiB}) {
    pool.release(pool.acquire(size));
    CHECK_LE(process_bytes("VmSize"), limit - 3 * GiB);
  }
}
