// A copier among other threads: callers that share it, CPUs that are busy, and a disk that is slow.
#include "support/files.hpp"
#include "support/mirror.hpp"

#include <filesystem>
#include <fstream>
#include <sched.h>

namespace {

// Sends bytes to the GPU and back, each way by one of the calls that go through staging.
void check_a_random_trip(const Copier &copier, const Lane &lane, int fd, std::mt19937 &random) {
  const size_t height = random_size(random, 64), width = random_size(random, MiB / height), size = width * height;
  const Bytes source = pattern_of(size, random());
  Bytes back(size);
  for (bool up : {true, false}) {
    char *to = up ? on_gpu(lane) : back.data(), *from = up ? const_cast<char *>(source.data()) : on_gpu(lane);
    const size_t way = random() % 4, left = width / 2;
    if (way == 0) {
      OK(up ? pinned_upload(copier, to, from, size, lane) : pinned_download(copier, to, from, size, lane));
    } else if (way == 1) {
      OK(pinned_copy_2d(copier, to, width, from, width, left, height, lane));
      OK(pinned_copy_2d(copier, to + left, width, from + left, width, width - left, height, lane));
    } else if (way == 2) {
      std::vector<pinned_copy_t> copies;
      for (size_t end = size; end > 0; end -= width) copies.push_back({to + end - width, from + end - width, width});
      OK(pinned_copy_batch(copier, copies.data(), copies.size(), lane));
    } else {
      OK(copy_files(pinned_write_files, copier, file_entries(from, fd, height, width), lane));
      OK(copy_files(pinned_read_files, copier, file_entries(to, fd, height, width), lane));
    }
  }
  CHECK(back == source);
}

std::vector<pid_t> worker_threads() {
  std::vector<pid_t> workers;
  for (const auto &task : std::filesystem::directory_iterator("/proc/self/task"))
    if (std::string name; std::ifstream(task.path() / "comm") >> name && name == "pinned-copy")
      workers.push_back(std::stoi(task.path().filename()));
  return workers;
}

} // namespace

TEST(thirty_two_threads_make_every_kind_of_staged_copy_on_one_copier, CUDA) {
  CHECK(cu::use_gpu());
  const std::vector<Lane> lanes(32);
  for (size_t staging : {MiB, 16 * MiB}) {
    const Copier copier([&](auto &it) { it.staging_bytes = staging; });
    on_threads(lanes.size(), [&](int thread) {
      std::mt19937 random(staging + thread);
      const int fd = file_of({}, O_RDWR);
      for (int round = 0; round < 5; round++) check_a_random_trip(copier, lanes[thread], fd, random);
      close(fd);
    });
    CHECK_EQ(copier.stats().staging_in_use_bytes, 0);
  }
}

TEST(a_call_gets_half_of_the_staging_while_no_other_waits_for_it, CUDA) {
  const size_t staging = 8 * MiB;
  const Copier copier([&](auto &it) { it.staging_bytes = staging; });
  Lane lane(staging);
  write_gpu(lane, pattern_of(staging, 1));
  std::vector<std::thread> threads;
  // The stream is held up, so each download keeps what it has taken.
  auto start_download = [&](size_t size, size_t taken) {
    threads.emplace_back([&, size] {
      Bytes back(size);
      OK(pinned_download(copier, back.data(), on_gpu(lane), size, lane));
      CHECK(holds(back.data(), size, 1));
    });
    CHECK(eventually([&] { return copier.stats().staging_in_use_bytes == taken; }));
  };
  lane.hold_up();
  // Calls that need little leave a large one its half, and the next one the rest.
  for (size_t calls = 1; calls <= 6; calls++) start_download(128 * KiB, calls * 128 * KiB);
  start_download(staging, 768 * KiB + staging / 2);
  start_download(staging, staging - 256 * KiB);
  lane.finish();
  for (std::thread &thread : threads) thread.join();
  CHECK_EQ(copier.stats().staging_in_use_bytes, 0);
}

TEST(a_caller_that_waits_never_yields_its_cpu, CUDA) {
  // On a busy machine, each yield would cost it a whole time slice.
  static const std::thread::id caller = std::this_thread::get_id();
  static int yields = 0;
  os::on("sched_yield", [](long *) -> std::optional<long> {
    if (std::this_thread::get_id() == caller) yields++;
    return {};
  });
  CHECK(cu::use_gpu());
  Lane lane;
  const int fd = file_of({}, O_RDWR);
  Bytes memory(32 * KiB);
  std::mt19937 random(21);
  with_each_copier([&](const Copier &copier) {
    yields = 0;
    for (int round = 0; round < 20; round++) check_a_random_trip(copier, lane, fd, random);
    lane.hold_up();
    const ResumeSoon resume(lane);
    OK(pinned_download(copier, memory.data(), on_gpu(lane), memory.size(), lane));
    CHECK(resume.happened() && yields == 0);
  });
}

TEST(workers_do_not_preempt_other_threads_and_the_caller_keeps_its_policy, CUDA) {
  bool has_batch_policy = false;
  on_threads(1, [&](int) {
    const sched_param none = {};
    has_batch_policy = sched_getscheduler(0) == SCHED_OTHER && sched_setscheduler(0, SCHED_BATCH, &none) == 0;
  });
  if (!has_batch_policy) skip("threads cannot change to SCHED_BATCH here");
  const Copier copier;
  CHECK(eventually([] {
    const std::vector<pid_t> workers = worker_threads();
    return workers.size() == 2 &&
           std::all_of(workers.begin(), workers.end(), [](pid_t it) { return sched_getscheduler(it) == SCHED_BATCH; });
  }));
  CHECK_EQ(sched_getscheduler(0), SCHED_OTHER);
}

TEST(a_file_that_is_not_cached_is_read_by_few_threads_that_do_not_spin, CUDA) {
  static std::atomic<int> is_cached, readers, most_readers, yields;
  os::on("preadv2", [](long *) { return is_cached ? 1 : os::refuse(EAGAIN); });
  os::on("sched_yield", [](long *) -> std::optional<long> { return yields++, std::nullopt; });
  os::on("pread", [](long *) -> std::optional<long> {
    const int now = ++readers;
    for (int most = most_readers; most < now && !most_readers.compare_exchange_weak(most, now);) continue;
    // The disk is slow. A cached read lasts until others have joined it.
    is_cached ? CHECK(eventually([] { return most_readers > 4; })) : std::this_thread::sleep_for(5ms);
    return readers--, std::nullopt;
  });
  const Copier copier([](auto &it) { it.threads = 12; });
  const Lane lane;
  const size_t size = 12 * MiB;
  const int fd = file_of(pattern_of(size, 1));
  Mirror memories[] = {{lane, Memory::gpu, size}, {lane, Memory::pageable, size}};
  for (bool cached : {false, true})
    for (Mirror &memory : memories) {
      is_cached = cached, most_readers = 0;
      memory.refill(2), fill(memory.expected.data(), size, 1);
      OK(copy_files(pinned_read_files, copier, file_entries(memory.base, fd, 48, size / 48), lane));
      CHECK(memory.is_true());
      CHECK(cached ? most_readers > 4 : most_readers <= 2 && yields == 0);
    }
}
