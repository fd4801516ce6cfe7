// NUMA nodes and huge pages. What this machine lacks is pretended.
#include "support/gpu.hpp"

#include <array>
#include <fstream>
#include <mutex>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

namespace {

constexpr size_t size = 80 * MiB;

// Two nodes with one CPU each, and two GPUs, one on each. A page is on the node that its range was bound to, or else on
// that of the CPU that touched it.
class TwoNodes {
public:
  TwoNodes() {
    setenv("SIM_DEVICES", "2", 1), setenv("SIM_NODES", "2", 1);
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
      if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
    if (cpus.size() < 2) skip("it needs two CPUs");
    os::pretend_file("/sys/devices/system/node/has_memory", "0-1\n");
    for (int node : {0, 1}) {
      const std::string number = std::to_string(node);
      os::pretend_file("/sys/devices/system/node/node" + number + "/cpulist", std::to_string(cpus[node]) + "\n");
      os::pretend_file("/sys/bus/pci/devices/0000:a" + number + ":00.0/numa_node", number + "\n");
      set_free(node, 8 * GiB);
    }
    os::on("mbind", [this](long *with) {
      if (refuse_mbind) return os::refuse(EPERM);
      strict = with[2] == 2;
      return place(with[0], with[1], __builtin_ctzl(*reinterpret_cast<long *>(with[3]))), std::optional<long>(0);
    });
    // The library looks at each huge page as it touches it.
    os::on("mincore", [this](long *with) {
      if (refuse_mbind && size_t(with[1]) < MiB)
        place(with[0] & -long(2 * MiB), 2 * MiB, spill ? 0 : sched_getcpu() == cpus[1]);
      return std::nullopt;
    });
    os::on("get_mempolicy", [this](long *with) { return *reinterpret_cast<int *>(with[0]) = node_at(with[3]), 0; });
  }

  void set_free(int node, size_t bytes) const {
    const std::string name = std::to_string(node), half = std::to_string(bytes / KiB / 2) + " kB\n";
    os::pretend_file("/sys/devices/system/node/node" + name + "/meminfo",
                     "Node " + name + " MemFree: " + half + "Node " + name + " Inactive(file): " + half);
  }

  // Whether every page is on `node`, and a query says so.
  bool all_on(int node, const char *memory, size_t bytes) {
    const pinned_info_t info = query(memory);
    for (size_t at = 0; at < bytes && info.backing != PINNED_BACKING_MAPPED; at += MiB)
      if (node_at(long(memory + at)) != node) return false;
    return info.numa_node == node;
  }

  cpu_set_t allowed;
  std::vector<int> cpus;
  std::atomic<bool> refuse_mbind = false, strict = false, spill = false;

private:
  void place(long start, long bytes, int node) {
    const std::lock_guard<std::mutex> lock(lock_);
    placed_.push_back({start, start + bytes, node});
  }
  int node_at(long address) {
    const std::lock_guard<std::mutex> lock(lock_);
    const auto latest =
        std::find_if(placed_.rbegin(), placed_.rend(), [&](auto it) { return it[0] <= address && address < it[1]; });
    return latest == placed_.rend() ? 0 : latest->back();
  }
  std::mutex lock_;
  // Starts, ends and nodes.
  std::vector<std::array<long, 3>> placed_;
};

auto on_node(int node) {
  return [=](auto &it) { it.numa_kind = PINNED_NUMA_NODE, it.numa_node = node; };
}

auto with_pages(uint32_t huge_pages, uint32_t flags = 0) {
  return [=](auto &it) { it.huge_pages = huge_pages, it.flags = flags, it.block_size = MiB; };
}

// The kernel's own count of the huge pages that the process maps.
size_t huge_bytes() {
  std::ifstream file("/proc/self/smaps_rollup");
  size_t total = 0;
  for (std::string word; file >> word;)
    if (size_t kib = 0;
        (word == "AnonHugePages:" || word == "ShmemPmdMapped:" || word.find("_Hugetlb:") != word.npos) && file >> kib)
      total += kib * KiB;
  return total;
}

size_t free_reserved_pages() {
  std::ifstream file("/proc/meminfo");
  size_t count = 0;
  for (std::string word; file >> word;)
    if (word == "HugePages_Free:") file >> count;
  return count;
}

} // namespace

TEST(memory_is_near_the_gpu_of_the_thread_that_asks, SIMS) {
  TwoNodes machine;
  for (int gpu : {1, 0, 1}) {
    CHECK(cu::use_gpu(gpu));
    for (size_t bytes : {KiB, 300 * MiB}) {
      char *block = allocate(bytes);
      CHECK(machine.all_on(gpu, block, bytes) && !machine.strict);
      OK(pinned_free(block));
    }
    Pool named([&](auto &it) { it.gpu_kind = PINNED_GPU_ORDINAL, it.gpu = 1 - gpu; });
    CHECK(machine.all_on(1 - gpu, named.acquire(MiB), MiB));
  }
  if (machine_is("sim")) CHECK_LE(2 * MiB, sim::count("created_on_node_1"));
}

TEST(a_block_never_crosses_from_one_node_to_the_other, NO_GPU) {
  TwoNodes machine;
  const Pool pools[] = {Pool(on_node(0)), Pool(on_node(1))};
  std::mt19937 random(1);
  for (int i = 0; i < 200; i++) {
    const int node = random() % 2;
    const size_t bytes = 1 + random() % (3 * MiB);
    char *block = i % 2 ? pools[node].acquire(bytes) : allocate_with(bytes, on_node(node));
    CHECK(machine.all_on(node, block, bytes));
    if (i % 8) std::thread([=] { OK(pinned_free(block)); }).join();
  }
}

TEST(a_pool_stays_on_the_node_where_it_first_grew, SIMS) {
  TwoNodes machine;
  const Pool pool;
  for (int gpu : {1, 0}) CHECK(cu::use_gpu(gpu)), CHECK(machine.all_on(1, pool.acquire(3 * MiB), 3 * MiB));
}

TEST(a_full_node_is_refused_if_it_was_named_and_left_if_not, SIM) {
  TwoNodes machine;
  CHECK(cu::use_gpu(1));
  machine.set_free(1, 64 * MiB);
  REFUSED(try_allocate(size, [](auto &it) { on_node(1)(it), it.block_size = MiB; }), OUT_OF_MEMORY,
          "node 1 has only 64 MiB");
  OK(try_allocate(size, [](auto &it) { it.block_size = MiB; }));
  sim::fail("cuMemCreate", cu::out_of_memory, 1);
  CHECK_EQ(query(Pool().acquire(MiB)).numa_node, 0);
  sim::fail("cuMemCreate", cu::out_of_memory, 1);
  CHECK_EQ(query(Pool(on_node(1)).acquire(MiB)).numa_node, 1);
}

TEST(with_gpus_on_two_nodes_a_warm_allocation_only_looks_at_the_current_context, SIMS) {
  TwoNodes machine;
  for (int gpu : {0, 1, 0}) {
    CHECK(cu::use_gpu(gpu));
    char *first = allocate(KiB);
    CHECK(machine.all_on(gpu, first, KiB));
    OK(pinned_free(first));
    const uint64_t calls = sim::count("cu"), looks = sim::count("cuCtxGetCurrent");
    for (int i = 0; i < 100; i++) {
      char *block = allocate(KiB);
      CHECK(block == first);
      OK(pinned_free(block));
    }
    CHECK(sim::count("cu") - calls == 100 && sim::count("cuCtxGetCurrent") - looks == 100);
  }
}

TEST(where_mbind_is_refused_pages_are_touched_on_the_nodes_cpus, NO_GPU) {
  TwoNodes machine;
  machine.refuse_mbind = true;
  cpu_set_t now;
  auto chunked_on = [](int node) { return [=](auto &it) { on_node(node)(it), it.block_size = MiB; }; };
  for (int node : {1, 0}) {
    CHECK(machine.all_on(node, allocate_with(size, chunked_on(node)), size));
    sched_getaffinity(0, sizeof now, &now);
    CHECK(CPU_EQUAL(&now, &machine.allowed));
  }
  machine.spill = true;
  REFUSED(try_allocate(size, chunked_on(1)), OUT_OF_MEMORY, "came from NUMA node 0");
  // Docker refuses this too, and then the kernel's own list tells that all this machine's pages are on node 0.
  os::on("get_mempolicy", [](long *) { return os::refuse(EPERM); });
  if (has_cuda() && entries_of("/sys/devices/system/node") > 0 &&
      !std::ifstream("/sys/devices/system/node/node1/cpulist")) {
    REFUSED(try_allocate(size, chunked_on(1)), OUT_OF_MEMORY, "came from NUMA node 0");
    CHECK(cu::use_gpu(1));
    CHECK_EQ(query(allocate_with(size, [](auto &it) { it.block_size = MiB; })).numa_node, 0);
  }
  CPU_ZERO(&now);
  CPU_SET(machine.cpus[0], &now);
  sched_setaffinity(0, sizeof now, &now);
  REFUSED(try_allocate(size, chunked_on(1)), UNSUPPORTED, "none of its CPUs");
  OK(try_allocate(size, [](auto &it) { it.block_size = MiB; }));
}

TEST(the_callers_missing_pages_are_touched_on_the_node, NO_GPU) {
  TwoNodes machine;
  std::atomic<size_t> on_node_1 = 0;
  os::on("madvise",
         [&](long *with) { return on_node_1 += sched_getcpu() == machine.cpus[1] ? with[1] : 0, std::nullopt; });
  char *memory = map_untouched(size);
  fill(memory, MiB, 1);
  OK(try_register(memory, size, on_node(1)));
  CHECK(on_node_1 == size && holds(memory, MiB, 1));
}

TEST(a_node_is_checked_and_anywhere_binds_nothing, ANY) {
  static char buffer[16];
  for (int node : {-1, 1000}) {
    REFUSED(try_allocate(1, on_node(node)), INVALID_ARGUMENT, "there is no NUMA node");
    REFUSED(try_create(on_node(node)), INVALID_ARGUMENT, "there is no NUMA node");
    REFUSED(try_register(buffer, sizeof buffer, on_node(node)), INVALID_ARGUMENT, "there is no NUMA node");
  }
  REFUSED(try_allocate(1, [](auto &it) { it.numa_node = 1; }), INVALID_ARGUMENT, "set numa_kind");
  REFUSED(try_allocate(1, [](auto &it) { it.numa_kind = 3; }), INVALID_ARGUMENT, "PINNED_NUMA_*");
  REFUSED(try_allocate(1, [](auto &it) { it.huge_pages = 5; }), INVALID_ARGUMENT, "PINNED_HUGE_PAGES_*");
  check_nothing_is_held();
  const int node = query(allocate(1)).numa_node;
  if (node >= 0) CHECK_EQ(query(allocate_with(size, on_node(node))).numa_node, node);
  os::on("mbind", [](long *) -> long { fail(__FILE__, __LINE__, "mbind was called"); });
  OK(try_allocate(size, [](auto &it) { it.numa_kind = PINNED_NUMA_ANYWHERE, it.block_size = MiB; }));
}

TEST(a_query_reports_the_pages_that_the_kernel_counts, ANY) {
  OK(pinned_free(allocate(1)));
  for (uint32_t flags : {0u, uint32_t{PINNED_SHAREABLE}})
    for (uint32_t wish : {PINNED_HUGE_PAGES_PREFER, PINNED_HUGE_PAGES_OFF, PINNED_HUGE_PAGES_REQUIRE}) {
      in_case("flags " + std::to_string(flags) + ", huge_pages " + std::to_string(wish));
      const size_t before = huge_bytes();
      void *block = nullptr;
      if (try_allocate(size, with_pages(wish, flags), &block) == PINNED_ERR_OUT_OF_MEMORY &&
          wish == PINNED_HUGE_PAGES_REQUIRE)
        skip("this machine gives no huge pages");
      const pinned_info_t info = query(block);
      CHECK_EQ(info.huge_page_percent, 100 * (huge_bytes() - before) / size);
      CHECK_EQ(info.page_size > size_t(getpagesize()), info.huge_page_percent == 100);
      if (wish != PINNED_HUGE_PAGES_PREFER) CHECK_EQ(info.huge_page_percent, wish == PINNED_HUGE_PAGES_OFF ? 0 : 100);
      round_trip(block, MiB);
      OK(pinned_free(block));
    }
  const size_t before = huge_bytes();
  char *theirs = map_untouched(size);
  OK(pinned_register(theirs, size, 0));
  if (query(theirs).page_size != 0) CHECK_EQ(query(theirs).huge_page_percent, 100 * (huge_bytes() - before) / size);
}

TEST(without_huge_pages_prefer_carries_on_and_require_fails, ANY) {
  if (free_reserved_pages() > 0) skip("this machine has reserved huge pages");
  CHECK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);
  for (uint32_t flags : {0u, uint32_t{PINNED_SHAREABLE}}) {
    char *block = allocate_with(size, with_pages(PINNED_HUGE_PAGES_PREFER, flags));
    CHECK(query(block).page_size == size_t(getpagesize()) && query(block).huge_page_percent == 0);
    OK(pinned_free(block));
    for (uint32_t wish : {PINNED_HUGE_PAGES_REQUIRE, PINNED_HUGE_PAGES_REQUIRE_TRANSPARENT})
      REFUSED(try_allocate(size, with_pages(wish, flags)), OUT_OF_MEMORY, "no transparent huge page");
    REFUSED(try_allocate(size, with_pages(PINNED_HUGE_PAGES_REQUIRE_RESERVED, flags)), OUT_OF_MEMORY,
            "vm.nr_hugepages");
    REFUSED(try_create([&](auto &it) { with_pages(PINNED_HUGE_PAGES_REQUIRE, flags)(it), it.initial_blocks = 1; }),
            OUT_OF_MEMORY, "huge page");
    check_nothing_is_held();
  }
}

// A full node or hugetlb cgroup lets the mapping succeed and a write raise SIGBUS. So does a file that is too short.
TEST(a_page_that_the_system_withholds_is_an_error_and_no_signal, ANY) {
  os::on("memfd_create", [](long *with) { return with[1] &= ~MFD_HUGETLB, std::nullopt; });
  os::on("ftruncate64", [](long *with) { return with[1] -= 10 * MiB, std::nullopt; });
  for (bool old_kernel : {false, true}) {
    if (old_kernel) os::on("madvise", [](long *) { return os::refuse(EINVAL); });
    REFUSED(try_allocate(size, with_pages(PINNED_HUGE_PAGES_REQUIRE_RESERVED)), OUT_OF_MEMORY,
            "no reserved huge page left");
    REFUSED(try_allocate(size, with_pages(PINNED_HUGE_PAGES_PREFER, PINNED_SHAREABLE)), OUT_OF_MEMORY, "gave no page");
    check_nothing_is_held();
  }
}

TEST(required_huge_pages_are_transparent_where_reserved_ones_are_withheld, ANY) {
  if (try_allocate(size, with_pages(PINNED_HUGE_PAGES_REQUIRE_TRANSPARENT)) != PINNED_OK)
    skip("this machine gives no huge pages");
  os::on("memfd_create", [](long *with) { return with[1] &= ~MFD_HUGETLB, std::nullopt; });
  os::on("ftruncate64", [](long *with) { return with[1] /= 2, std::nullopt; });
  CHECK_EQ(query(allocate_with(size, with_pages(PINNED_HUGE_PAGES_REQUIRE))).huge_page_percent, 100);
  const Pool pool([](auto &it) {
    it.huge_pages = PINNED_HUGE_PAGES_REQUIRE_TRANSPARENT, it.flags = PINNED_TRANSPORT, it.max_bytes = 23 * MiB;
  });
  for (int i = 0; i < 22; i++) pool.acquire(MiB);
}

TEST(reserved_huge_pages_are_taken_and_given_back, ANY) {
  const size_t before = free_reserved_pages();
  if (before < 2) skip("this machine has no reserved huge pages");
  char *block = allocate_with(MiB, with_pages(PINNED_HUGE_PAGES_REQUIRE_RESERVED));
  CHECK(query(block).huge_page_percent == 100 && free_reserved_pages() < before);
  round_trip(block, MiB);
  OK(pinned_free(block)), OK(pinned_trim(0, nullptr));
  CHECK_EQ(process_stats().held_bytes, 0);
}

TEST(a_wish_for_pages_needs_memory_that_we_map_ourselves, ANY) {
  for (uint32_t backing : {PINNED_BACKING_MAPPED, PINNED_BACKING_HOST_ALLOC}) {
    REFUSED(try_allocate(1, [&](auto &it) { it.backing = backing, it.huge_pages = PINNED_HUGE_PAGES_OFF; }),
            INVALID_ARGUMENT, "huge_pages");
    REFUSED(try_create([&](auto &it) { it.backing = backing, it.flags = PINNED_TRANSPORT; }), INVALID_ARGUMENT,
            "PINNED_TRANSPORT");
  }
  REFUSED(try_allocate(1, [](auto &it) { it.flags = PINNED_SHAREABLE | PINNED_WRITE_COMBINED; }), INVALID_ARGUMENT,
          "PINNED_SHAREABLE");
  REFUSED(try_create([](auto &it) { it.huge_pages = PINNED_HUGE_PAGES_REQUIRE, it.max_bytes = MiB; }), INVALID_ARGUMENT,
          "raise max_bytes");
}
