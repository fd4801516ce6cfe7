// Requests stay within the memory that is free. The machine and its cgroup are pretended.
#include "support/headroom.hpp"

#include <sys/resource.h>

namespace {

void pretend_two_nodes(size_t free_on_0, size_t free_on_1) {
  os::pretend_file("/sys/devices/system/node/has_memory", "0-1\n");
  os::pretend_file("/sys/devices/system/node/node0/meminfo", kb("Node 0 MemFree", free_on_0));
  os::pretend_file("/sys/devices/system/node/node1/meminfo", kb("Node 1 MemFree", free_on_1));
  os::pretend_file("/proc/self/status", "Mems_allowed_list:\t0-1\n");
}

void without_descriptors(const std::function<void()> &body) {
  rlimit usual;
  CHECK(getrlimit(RLIMIT_NOFILE, &usual) == 0);
  const rlimit none = {0, usual.rlim_max};
  CHECK(setrlimit(RLIMIT_NOFILE, &none) == 0);
  body();
  CHECK(setrlimit(RLIMIT_NOFILE, &usual) == 0);
}

} // namespace

TEST(mapped_memory_counts_against_a_cgroup_that_is_not_charged_for_it, MODERN) {
  const Cgroup cgroup(128 * MiB + margin);
  const Pool pool(of_mapped_memory);
  pool.release(pool.acquire(1)), pool.trim();
  const size_t descriptors = entries_of("/proc/self/fd");
  char *first = pool.acquire(96 * MiB);
  CHECK_EQ(room(), 32 * MiB);
  void *refused = nullptr;
  REFUSED(pinned_pool_acquire(pool, 64 * MiB, &refused), OUT_OF_MEMORY, "has only 32 MiB to spare");
  REFUSED(try_touch(64 * MiB), OUT_OF_MEMORY, cgroup.folder.c_str());
  pool.release(pool.acquire(32 * MiB));
  pool.release(first), pool.trim();
  CHECK_EQ(room(), 128 * MiB);
  CHECK_EQ(entries_of("/proc/self/fd"), descriptors);
}

TEST(mapped_memory_is_not_counted_twice_against_the_machine, MODERN) {
  const Cgroup roomy(16 * GiB);
  const Pool pool(of_mapped_memory);
  char *first = pool.acquire(96 * MiB);
  pretend_machine(64 * MiB + margin);
  pool.release(pool.acquire(64 * MiB));
  pool.release(first);
}

TEST(memory_high_limits_the_headroom, ANY) {
  const Cgroup cgroup(8 * GiB);
  cgroup.set("memory.high", std::to_string(64 * MiB + margin));
  REFUSED(try_allocate(80 * MiB, [](auto &) {}), OUT_OF_MEMORY, "has only 64 MiB to spare");
  cgroup.set("memory.high", "max\n");
  OK(try_allocate(80 * MiB, [](auto &) {}));
}

TEST(a_process_that_is_bound_to_a_full_node_is_refused, NONE) {
  const Cgroup roomy(16 * GiB);
  pretend_two_nodes(8 * GiB, 64 * MiB + margin);
  OK(try_touch(80 * MiB));
  os::pretend_file("/proc/self/status", "Mems_allowed_list:\t1\n");
  REFUSED(try_touch(80 * MiB), OUT_OF_MEMORY, "NUMA node 1, to which the process is bound, has only 64 MiB");
  os::pretend_file("/proc/self/status", "Mems_allowed_list:\t0-1\n");
  constexpr int preferred = 1, bind = 2, static_nodes = 1 << 15;
  for (auto [mode, nodes, fits] : {std::tuple{bind, 0b10, false},
                                   {bind | static_nodes, 0b10, false},
                                   {bind, 0b01, true},
                                   {bind, 0b11, true},
                                   {preferred, 0b10, true}}) {
    in_case("mode " + std::to_string(mode) + " and mask " + std::to_string(nodes));
    os::on("get_mempolicy", [mode = mode, nodes = nodes](long *with) {
      if (!with[1]) return os::refuse(EPERM);
      *reinterpret_cast<int *>(with[0]) = mode, *reinterpret_cast<long *>(with[1]) = nodes;
      return std::optional<long>(0);
    });
    CHECK_EQ(try_touch(80 * MiB), fits ? PINNED_OK : PINNED_ERR_OUT_OF_MEMORY);
  }
}

TEST(reclaimable_slab_is_free_and_shared_memory_is_not, ANY) {
  const Cgroup full(GiB, [] { return GiB; });
  const std::string half = std::to_string(GiB / 2) + "\n";
  full.set("memory.stat", "file " + half + "shmem " + half + "inactive_anon " + half + "slab_unreclaimable " + half);
  REFUSED(try_allocate(80 * MiB, [](auto &) {}), OUT_OF_MEMORY, "PINNED_HEADROOM=0");
  full.set("memory.stat", "slab_reclaimable " + half);
  OK(try_allocate(80 * MiB, [](auto &) {}));
}

TEST(the_headroom_switch_skips_every_check_but_the_limit, ANY) {
  setenv("PINNED_HEADROOM", "0", 1), setenv("PINNED_LIMIT", "128M", 1);
  const Cgroup full(GiB, [] { return GiB; });
  pretend_machine(0);
  pretend_two_nodes(0, 0);
  os::pretend_file("/proc/self/status", "Mems_allowed_list:\t0\n");
  os::on("mbind", [](long *) { return 0; });
  OK(try_allocate(80 * MiB, [](auto &it) { it.numa_kind = PINNED_NUMA_NODE, it.block_size = MiB; }));
  char *memory = map_untouched(32 * MiB);
  OK(pinned_register(memory, 32 * MiB, 0));
  REFUSED(try_touch(100 * MiB), OUT_OF_MEMORY, "PINNED_LIMIT");
  OK(pinned_unregister(memory));
}

TEST(a_lack_of_descriptors_at_first_use_is_not_remembered, NONE) {
  const Cgroup cgroup(64 * MiB + margin);
  pretend_two_nodes(8 * GiB, 8 * GiB);
  without_descriptors([] { OK(try_touch(MiB)); });
  OK(pinned_trim(0, nullptr));
  REFUSED(try_touch(80 * MiB), OUT_OF_MEMORY, "has only 64 MiB to spare");
  os::on("mbind", [](long *) { return 0; });
  OK(try_allocate(MiB, [](auto &it) { it.numa_kind = PINNED_NUMA_NODE, it.numa_node = 1; }));
}

TEST(the_limit_holds_without_descriptors, NONE) {
  const Cgroup cgroup(GiB);
  for (const char *limit : {"64M", "6.25%"})
    passes_in_child([&] {
      setenv("PINNED_LIMIT", limit, 1);
      without_descriptors([] { REFUSED(try_touch(80 * MiB), OUT_OF_MEMORY, "PINNED_LIMIT"), process_stats(); });
      CHECK_EQ(process_stats().limit_bytes, 64 * MiB);
      without_descriptors([] {
        REFUSED(try_touch(80 * MiB), OUT_OF_MEMORY, "64 MiB that PINNED_LIMIT allows");
        OK(try_touch(32 * MiB));
      });
    });
}
