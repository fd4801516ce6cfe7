// Getting a large region: progress, threads, and all or nothing.
#include "support/gpu.hpp"

#include <sched.h>
#include <sys/mman.h>

namespace {

constexpr size_t block = 5 * MiB, blocks = 40, size = blocks * block;

struct Progress {
  static int32_t tell(uint64_t done, uint64_t total, void *data) {
    Progress &self = *static_cast<Progress *>(data);
    CHECK(total == size && std::this_thread::get_id() == self.thread);
    self.seen.push_back(done);
    if (self.also) self.also();
    return self.seen.size() == self.cancel_at;
  }
  template <class Options> void attach(Options &options) {
    options.block_size = block, options.progress = tell, options.progress_data = this;
  }

  size_t cancel_at = 0;
  std::function<void()> also;
  std::vector<uint64_t> seen;
  std::thread::id thread = std::this_thread::get_id();
};

// Each pins the memory, and gives it back if that worked.
std::vector<std::function<pinned_status_t(Progress &)>> ways() {
  return {
      [](Progress &progress) { return try_allocate(size, [&](auto &it) { progress.attach(it); }); },
      [](Progress &progress) { return try_create([&](auto &it) { progress.attach(it), it.initial_blocks = blocks; }); },
      [](Progress &progress) {
        char *memory = map_untouched(size);
        const pinned_status_t status = try_register(memory, size, [&](auto &it) { progress.attach(it); });
        if (status == PINNED_OK) OK(pinned_unregister(memory));
        return munmap(memory, size), status;
      }};
}

} // namespace

TEST(a_chunk_that_fails_undoes_the_others, SIMS) {
  for (const auto &way : ways()) {
    Progress progress;
    sim::fail("cuMemHostRegister", cu::unknown, 1, 2);
    REFUSED(way(progress), CUDA, "chunk 3 of 4, at offset 125829120: cuMemHostRegister failed");
    CHECK_EQ(pinned_last_cuda_error(), cu::unknown);
    check_nothing_is_held();
    CHECK_LE(process_bytes("VmRSS"), 100 * MiB);
    OK(way(progress));
  }
}

TEST(progress_rises_to_the_total_and_can_cancel_at_any_point, ANY) {
  for (const auto &way : ways()) {
    Progress whole;
    OK(way(whole));
    CHECK(whole.seen.size() >= 5 && whole.seen.front() == 0 && whole.seen.back() == size);
    CHECK(std::is_sorted(whole.seen.begin(), whole.seen.end()) && whole.seen.end()[-2] < size);
    const size_t threads = entries_of("/proc/self/task"), resident = process_bytes("VmRSS");
    for (size_t call : {size_t{1}, size_t{2}, whole.seen.size() / 2, whole.seen.size()}) {
      Progress cancelling;
      cancelling.cancel_at = call;
      REFUSED(way(cancelling), CANCELLED, ("cancelled it at offset " + std::to_string(whole.seen[call - 1])).c_str());
      CHECK_EQ(cancelling.seen.size(), call);
      check_nothing_is_held();
      CHECK_LE(process_bytes("VmRSS"), resident + 20 * MiB);
      CHECK(eventually([&] { return entries_of("/proc/self/task") <= threads; }));
    }
  }
}

TEST(a_progress_callback_may_use_the_library, ANY) {
  for (const auto &way : ways()) {
    Progress progress;
    progress.also = [] { OK(pinned_free(allocate(KiB))), process_stats(), OK(pinned_trim(0, nullptr)); };
    OK(way(progress));
  }
  char *theirs = map_untouched(size);
  Progress progress;
  progress.also = [&] { REFUSED(pinned_unregister(theirs), INVALID_ARGUMENT, "still being registered"); };
  OK(try_register(theirs, size, [&](auto &it) { progress.attach(it); }));
}

TEST(the_threads_respect_the_option_the_quota_and_the_affinity_mask, NO_GPU) {
  static std::atomic<size_t> started;
  os::on("pthread_create", [](long *) { return started++, std::nullopt; });
  auto helpers = [](uint32_t threads) {
    started = 0;
    OK(try_allocate(size, [&](auto &it) {
      it.block_size = threads == 1 ? 0 : block, it.threads = threads, it.flags = PINNED_ZERO;
    }));
    return started.load();
  };
  cpu_set_t cpus;
  sched_getaffinity(0, sizeof cpus, &cpus);
  CHECK_EQ(helpers(1), 0);
  CHECK_LE(helpers(1000), CPU_COUNT(&cpus) - 1);
  // A cgroup with one CPU's worth of time, wherever this machine mounts that controller, or nowhere.
  os::pretend_file("/proc/self/cgroup", "1:cpu:/\n");
  os::pretend_file("/proc/self/mountinfo", "1 0 0:1 / /proc rw - cgroup cgroup rw,cpu\n");
  auto set_quota = [&](const char *microseconds) {
    for (const std::string root : {"/proc", "/sys/fs/cgroup/cpu", "/sys/fs/cgroup/cpu,cpuacct"})
      os::pretend_file(root + "/cpu.cfs_quota_us", microseconds),
          os::pretend_file(root + "/cpu.cfs_period_us", "100000\n");
  };
  set_quota("100000\n");
  CHECK_EQ(helpers(0) + helpers(8), 0);
  set_quota("-1\n");
  CHECK_EQ(helpers(2), CPU_COUNT(&cpus) > 1);
  CPU_ZERO(&cpus);
  CPU_SET(sched_getcpu(), &cpus);
  sched_setaffinity(0, sizeof cpus, &cpus);
  CHECK_EQ(helpers(0) + helpers(8), 0);
}

TEST(pinned_threads_limits_prefaulting_and_is_a_copiers_default, SIM) {
  setenv("PINNED_THREADS", "1", 1);
  CHECK(cu::use_gpu());
  static std::atomic<size_t> started;
  os::on("pthread_create", [](long *) { return started++, std::nullopt; });
  OK(try_allocate(size, [](auto &it) { it.threads = 8; }));
  pinned_copier_t *copier = nullptr;
  pinned_copier_stats_t stats = PINNED_INIT(pinned_copier_stats_t);
  OK(pinned_copier_create(nullptr, &copier));
  OK(pinned_copier_stats(copier, &stats));
  CHECK(stats.threads == 1 && started == 0);
  OK(pinned_copier_destroy(copier));
}
