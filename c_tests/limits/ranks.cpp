// Processes and threads that pin at the same time stay within the memory that they share.
#include "support/headroom.hpp"

#include <csignal>
#include <fstream>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

namespace {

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

} // namespace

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
