// Requests stay within the memory that is free. The machine and its cgroup are pretended.
#include "support/gpu.hpp"

#include <csignal>
#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <linux/magic.h>
#include <sstream>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

namespace {

// What the library leaves free.
constexpr size_t margin = 16 * MiB;

std::string kb(const std::string &name, size_t bytes) { return name + ": " + std::to_string(bytes / KiB) + " kB\n"; }

void pretend_machine(size_t available) {
  os::pretend_file("/proc/meminfo", kb("MemTotal", 64 * GiB) + kb("MemAvailable", available));
}

// A v2 cgroup on a roomy machine. Its folder is real and empty, so that processes can lock it.
class Cgroup {
public:
  explicit Cgroup(size_t limit, std::function<size_t()> usage = [] { return 0; }) {
    CHECK(mkdtemp(folder.data()));
    pretend_machine(32 * GiB);
    os::pretend_file("/proc/self/mountinfo", "1 0 0:1 / " + folder + " rw - cgroup2 cgroup2 rw\n");
    os::pretend_file("/proc/self/cgroup", "0::/\n");
    set("memory.max", std::to_string(limit));
    os::pretend_changing_file(folder + "/memory.current", [=] { return std::to_string(usage()); });
  }
  // This fails if the library has left a file there.
  ~Cgroup() { CHECK(rmdir(folder.c_str()) == 0); }
  void set(const char *name, const std::string &contents) const { os::pretend_file(folder + "/" + name, contents); }

  std::string folder = std::filesystem::temp_directory_path() / "cgroup-XXXXXX";
};

size_t room() {
  const pinned_stats_t stats = process_stats();
  return stats.limit_bytes - stats.held_bytes - stats.registered_bytes;
}

// It is pageable, so that it is touched as registered memory is and needs no driver.
pinned_status_t try_touch(size_t size) {
  return try_allocate(size, [](auto &it) { it.backing = PINNED_BACKING_PAGEABLE, it.block_size = MiB; });
}

void of_mapped_memory(pinned_pool_config_t &config) { config.backing = PINNED_BACKING_MAPPED; }

// Is shared with forked children.
template <class T> T &shared() {
  void *memory = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(memory != MAP_FAILED);
  return *new (memory) T{};
}

// A process that stays, with all its memory, until it is killed.
pid_t start_rank(const std::function<void()> &body) {
  const pid_t rank = fork();
  CHECK(rank >= 0);
  if (rank > 0) return rank;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  body();
  for (;;) pause();
}

void kill_rank(pid_t rank) {
  int status = 0;
  CHECK(kill(rank, SIGKILL) == 0 && waitpid(rank, &status, 0) == rank && WIFSIGNALED(status));
}

// Ranks whose cgroup is charged for each huge page as they touch it.
struct Job {
  std::atomic<size_t> usage, peak;
  std::atomic<int> ready, pinning, served, refused;

  // The library touches shareable memory with madvise, so a hook can count the pages instead of allocating them.
  pinned_status_t pin(size_t size, uint32_t threads, const std::function<void()> &at_first_page) {
    std::atomic<size_t> touched = 0;
    os::on("madvise", [&](long *with) -> std::optional<long> {
      if (with[2] != MADV_POPULATE_WRITE) return {};
      if (touched.fetch_add(with[1]) == 0) at_first_page();
      const size_t now = usage += with[1];
      for (size_t seen = peak; seen < now && !peak.compare_exchange_weak(seen, now);) {
      }
      return 0;
    });
    void *block = nullptr;
    const auto configure = [&](pinned_alloc_options_t &it) {
      it.threads = threads;
      it.backing = PINNED_BACKING_PAGEABLE, it.flags = PINNED_SHAREABLE, it.huge_pages = PINNED_HUGE_PAGES_OFF;
    };
    const pinned_status_t status = try_allocate(size, configure, &block);
    os::on("madvise", [](long *) { return std::nullopt; });
    return status;
  }

  // Each rank that is admitted holds its first page back until `together` of them have got that far.
  void run(int count, size_t size, int together) {
    std::vector<pid_t> ranks;
    for (int i = 0; i < count; i++)
      ranks.push_back(start_rank([&] {
        for (ready++; ready < count;) std::this_thread::yield();
        const pinned_status_t status =
            pin(size, 1, [&] { pinning++, CHECK(eventually([&] { return pinning >= together; })); });
        if (status != PINNED_OK) REFUSED(status, OUT_OF_MEMORY, "to spare");
        (status == PINNED_OK ? served : refused)++;
      }));
    while (served + refused < count) CHECK(waitpid(-1, nullptr, WNOHANG) == 0), std::this_thread::sleep_for(1ms);
    for (pid_t rank : ranks) kill_rank(rank);
  }
};

// A file on disk, in the page cache.
struct CachedFile {
  explicit CachedFile(size_t bytes) : size(bytes), fd(mkstemp(name.data())) {
    const std::vector<char> part(MiB, 7);
    for (size_t at = 0; at < size; at += MiB) CHECK_EQ(write(fd, part.data(), MiB), MiB);
  }
  ~CachedFile() { unlink(name.c_str()); }
  char *map(int protection, int flags) const {
    void *memory = mmap(nullptr, size, protection, flags, fd, 0);
    CHECK(memory != MAP_FAILED);
    return static_cast<char *>(memory);
  }

  std::string name = "cached-XXXXXX";
  size_t size;
  int fd;
};

void need_a_disk() {
  struct statfs here;
  if (statfs(".", &here) != 0 || here.f_type == TMPFS_MAGIC) skip("the working directory is not on a disk");
}

// Runs `body` as this kernel lists mappings, and again as one before 6.11 does: only as text.
void with_either_list_of_mappings(const std::function<void()> &body) {
  body();
  in_case("the text of /proc/self/maps");
  os::pretend_changing_file("/proc/self/maps", [] {
    std::ostringstream text;
    text << std::ifstream("/proc/self/maps").rdbuf();
    return text.str();
  });
  body();
}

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

TEST(another_ranks_mapped_memory_counts_until_that_rank_ends, MODERN) {
  const Cgroup cgroup(128 * MiB + margin);
  auto &holding = shared<std::atomic<bool>>();
  const pid_t rank = start_rank([&] { (new Pool(of_mapped_memory))->acquire(96 * MiB), holding = true; });
  while (!holding) CHECK(waitpid(rank, nullptr, WNOHANG) == 0), std::this_thread::sleep_for(1ms);
  REFUSED(try_touch(80 * MiB), OUT_OF_MEMORY, "has only 32 MiB to spare");
  kill_rank(rank);
  OK(try_touch(80 * MiB));
}

TEST(a_claim_shrinks_as_its_pages_are_touched, NONE) {
  Job &job = shared<Job>();
  const Cgroup cgroup(GiB + margin, [&] { return job.usage.load(); });
  const pid_t rank = start_rank([&] {
    // The library measures the cgroup again and again while it touches.
    os::pretend_changing_file(cgroup.folder + "/memory.stat", [&] {
      if (job.usage >= 300 * MiB) raise(SIGSTOP);
      return std::string();
    });
    job.pin(600 * MiB, 1, [] {});
  });
  CHECK(waitpid(rank, nullptr, WUNTRACED) == rank && job.usage < 600 * MiB);
  CHECK_EQ(room(), GiB - 600 * MiB);
  kill_rank(rank);
}

TEST(of_ranks_that_start_together_as_many_are_served_as_fit, NONE) {
  for (int fit : {1, 2, 3}) {
    in_case(std::to_string(fit) + " that fit");
    Job &job = shared<Job>();
    const size_t size = 400 * MiB, limit = fit * size + size / 2;
    const Cgroup cgroup(limit, [&] { return job.usage.load(); });
    job.run(4, size, fit);
    CHECK_EQ(job.served, fit);
    // The others were refused before they touched a page.
    CHECK_EQ(job.peak, fit * size);
  }
}

TEST(ranks_that_only_just_fit_are_all_served_at_once, NONE) {
  Job &job = shared<Job>();
  const Cgroup cgroup(8 * 200 * MiB + margin, [&] { return job.usage.load(); });
  job.run(8, 200 * MiB, 8);
  CHECK_EQ(job.served, 8);
}

TEST(threads_that_start_together_do_not_all_refuse_each_other, NONE) {
  const Cgroup cgroup(160 * MiB, [] { return process_bytes("RssShmem"); });
  const auto shareable = [](auto &it) { it.backing = PINNED_BACKING_PAGEABLE, it.flags = PINNED_SHAREABLE; };
  void *blocks[4] = {};
  on_threads(4, [&](int thread) { try_allocate(96 * MiB, shareable, &blocks[thread]); });
  CHECK_EQ(std::count(blocks, blocks + 4, nullptr), 3);
}

TEST(a_stopped_rank_keeps_only_its_claim_and_a_dead_one_nothing, NONE) {
  Job &job = shared<Job>();
  const Cgroup cgroup(512 * MiB);
  auto &worker = shared<std::atomic<pid_t>>();
  const pid_t rank = start_rank([&] {
    job.pin(400 * MiB, 1, [&] {
      // A data loader's worker, which outlives the rank.
      if (fork() == 0) close(STDOUT_FILENO), close(STDERR_FILENO), worker = getpid(), alarm(60), pause();
      raise(SIGSTOP);
    });
  });
  int status = 0;
  CHECK(waitpid(rank, &status, WUNTRACED) == rank && WIFSTOPPED(status) && eventually([&] { return worker != 0; }));
  OK(try_touch(80 * MiB));
  REFUSED(try_touch(200 * MiB), OUT_OF_MEMORY, "other requests are pinning 400 MiB");
  kill_rank(rank);
  OK(try_touch(200 * MiB));
  CHECK(kill(worker, SIGKILL) == 0);
}

TEST(ranks_see_each_others_claims_on_the_machine, NONE) {
  os::pretend_file("/proc/self/mountinfo", "");
  char path[] = "meminfo-XXXXXX";
  std::ofstream((close(mkstemp(path)), path)) << kb("MemTotal", 64 * GiB) << kb("MemAvailable", 512 * MiB);
  os::on("open64", [&](long *with) {
    if (std::strcmp(reinterpret_cast<char *>(with[0]), "/proc/meminfo") == 0) with[0] = long(path);
    return std::nullopt;
  });
  const pid_t rank = start_rank([] { shared<Job>().pin(400 * MiB, 1, [] { raise(SIGSTOP); }); });
  CHECK(waitpid(rank, nullptr, WUNTRACED) == rank);
  CHECK_EQ(room(), 112 * MiB - margin);
  kill_rank(rank);
  CHECK_EQ(room(), 512 * MiB - margin);
  unlink(path);
}

TEST(a_request_stops_when_another_program_takes_the_memory_meanwhile, NONE) {
  Job &job = shared<Job>();
  const Cgroup cgroup(GiB, [&] { return job.usage > 0 ? job.usage + 600 * MiB : 0; });
  // The pages of a failed try are freed.
  os::on("munmap", [&](long *) { return job.usage = 0, std::nullopt; });
  REFUSED(job.pin(800 * MiB, 4, [] {}), OUT_OF_MEMORY, "free memory ran out while pages were touched");
  CHECK(400 * MiB < job.peak && job.peak + 600 * MiB <= GiB);
  check_nothing_is_held();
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

// The simulated driver touches nothing, so the machine needs to have no such pages.
TEST(the_callers_reserved_huge_pages_need_no_headroom, SIMS) {
  const size_t size = GiB;
  std::vector<void *> mappings;
  const int file = memfd_create("huge", MFD_HUGETLB), protection = PROT_READ | PROT_WRITE;
  if (file < 0 || ftruncate(file, size) != 0) skip("this kernel has no reserved huge pages");
  for (int sharing : {MAP_PRIVATE, MAP_SHARED})
    mappings.push_back(mmap(nullptr, size, protection, sharing | MAP_ANONYMOUS | MAP_HUGETLB | MAP_NORESERVE, -1, 0));
  mappings.push_back(mmap(nullptr, size, protection, MAP_SHARED | MAP_NORESERVE, file, 0));
  const Cgroup full(GiB, [] { return GiB; });
  with_either_list_of_mappings([&] {
    for (void *memory : mappings) {
      OK(pinned_register(memory, size, PINNED_READ_ONLY));
      OK(pinned_unregister(memory));
    }
    REFUSED(pinned_register(map_untouched(size), size, PINNED_READ_ONLY), OUT_OF_MEMORY, "to spare");
  });
  // A leak check would read them, and fault on every word.
  for (void *memory : mappings) CHECK(munmap(memory, size) == 0);
}

TEST(the_copy_of_a_private_file_mapping_needs_headroom, ANY) {
  const CachedFile file(32 * MiB);
  const Cgroup cgroup(24 * MiB + margin);
  with_either_list_of_mappings([&] {
    char *memory = file.map(PROT_READ | PROT_WRITE, MAP_PRIVATE), *read_only = file.map(PROT_READ, MAP_PRIVATE);
    for (uint32_t flags : {0, PINNED_READ_ONLY})
      REFUSED(pinned_register(memory, file.size, flags), OUT_OF_MEMORY, "32 MiB is needed");
    if (has_cuda()) REFUSED(pinned_register(read_only, file.size, PINNED_READ_ONLY), OUT_OF_MEMORY, "32 MiB is needed");
    // Pages that were written have been copied already.
    std::memset(memory + 8 * MiB, 1, 16 * MiB);
    OK(pinned_register(memory, file.size, 0));
    OK(pinned_unregister(memory));
  });
}

TEST(anonymous_memory_needs_headroom_until_it_is_written, ANY) {
  const Cgroup full(GiB, [] { return GiB; });
  const size_t size = 8 * MiB;
  char *memory = map_untouched(size);
  CHECK_EQ(std::count(memory, memory + size, 0), size);
  REFUSED(pinned_register(memory, size, 0), OUT_OF_MEMORY, "8 MiB is needed");
  fill(memory, size, 1);
  OK(pinned_register(memory, size, 0));
  OK(pinned_unregister(memory));
}

TEST(a_file_that_mincore_lies_about_counts_as_absent, NONE) {
  // The test's own files are its own, so it maps one of root's as another user.
  if (geteuid() == 0 && seteuid(65534) != 0) skip("it cannot become another user");
  const int fd = open("/bin/sh", O_RDONLY);
  const size_t size = lseek(fd, 0, SEEK_END);
  void *memory = mmap(nullptr, size, PROT_READ, MAP_SHARED, fd, 0);
  struct stat status;
  if (fstat(fd, &status) != 0 || status.st_uid == geteuid()) skip("the shell belongs to this user");
  const Cgroup full(GiB, [] { return GiB; });
  REFUSED(pinned_register(memory, size, PINNED_READ_ONLY), OUT_OF_MEMORY, "to spare");
}

TEST(page_cache_that_is_pinned_no_longer_counts_as_free, CUDA) {
  need_a_disk();
  const CachedFile file(32 * MiB);
  char *memory = file.map(PROT_READ, MAP_SHARED);
  const Cgroup cgroup(GiB, [] { return GiB - margin - 8 * MiB; });
  with_either_list_of_mappings([&] {
    cgroup.set("memory.stat", "inactive_file " + std::to_string(40 * MiB) + "\n");
    CHECK_EQ(room(), 48 * MiB);
    OK(pinned_register(memory, file.size, PINNED_READ_ONLY));
    CHECK_EQ(room(), 16 * MiB);
    REFUSED(try_touch(32 * MiB), OUT_OF_MEMORY, "has only 16 MiB to spare");
    OK(pinned_unregister(memory));
    CHECK_EQ(room(), 48 * MiB);

    // Another cgroup is charged for the file.
    cgroup.set("memory.stat", "");
    OK(pinned_register(memory, file.size, PINNED_READ_ONLY));
    CHECK_EQ(room(), 8 * MiB);
    OK(pinned_unregister(memory));
  });
  pretend_machine(24 * MiB + margin);
  REFUSED(pinned_register(memory, file.size, PINNED_READ_ONLY), OUT_OF_MEMORY, "the machine has only 24 MiB");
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
