// Clocks, medians and threads that start together.
#pragma once

#include "driver.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <sched.h>
#include <string>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>
#include <vector>

constexpr size_t KiB = 1 << 10, MiB = 1 << 20, GiB = 1 << 30;

inline std::string size_name(size_t size) {
  return size == 0     ? "mixed"
         : size >= MiB ? std::to_string(size / MiB) + " MiB"
         : size >= KiB ? std::to_string(size / KiB) + " KiB"
                       : std::to_string(size) + " B";
}

template <class Work> double seconds(Work &&work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double resident_mib() {
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * double(sysconf(_SC_PAGESIZE)) / MiB;
}

inline double quantile(std::vector<double> values, double share) {
  std::sort(values.begin(), values.end());
  return values[std::min(values.size() - 1, size_t(share * double(values.size())))];
}

template <class Sample> double median_of(int count, Sample &&sample) {
  std::vector<double> values;
  for (int i = 0; i < count; i++) values.push_back(sample());
  return quantile(values, 0.5);
}

// Runs body(index, start) on each thread, with the GPU current. start() returns once every thread has called it.
template <class Body> void on_threads(int count, Body &&body) {
  std::atomic<int> ready = 0;
  auto start = [&] {
    for (ready++; ready < count;) std::this_thread::yield();
  };
  std::vector<std::thread> threads;
  for (int i = 0; i < count; i++) threads.emplace_back([&, i] { cu::use_gpu(), body(i, start); });
  for (auto &thread : threads) thread.join();
}

// A virtual machine's first touch of a page is far slower than later ones, which would count against whoever is first.
inline void touch_memory_once(size_t size) {
  char *memory = static_cast<char *>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (memory == MAP_FAILED) return;
  madvise(memory, size, MADV_HUGEPAGE);
  on_threads(8, [&](int thread, auto) { std::memset(memory + thread * (size / 8), 1, size / 8); });
  munmap(memory, size);
}

// Binds this thread to core number `index`, so that two threads under test do not share one core's hyperthreads.
inline void take_core(size_t index) {
  cpu_set_t cpus;
  sched_getaffinity(0, sizeof cpus, &cpus);
  std::vector<int> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    int first_sibling = cpu;
    if (!CPU_ISSET(cpu, &cpus)) continue;
    std::ifstream("/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list") >>
        first_sibling;
    if (first_sibling == cpu) cores.push_back(cpu);
  }
  if (index >= cores.size()) return;
  CPU_ZERO(&cpus);
  CPU_SET(cores[index], &cpus);
  sched_setaffinity(0, sizeof cpus, &cpus);
}

// Nanoseconds for each call of step(i), over about `duration` seconds.
template <class Step> double time_each(double duration, Step &&step) {
  size_t steps = 0;
  double elapsed = 0;
  const auto start = std::chrono::steady_clock::now();
  while (elapsed < duration) {
    for (const size_t end = steps + 1024; steps < end; steps++) step(steps);
    elapsed = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  return elapsed * 1e9 / double(steps);
}

class Stream {
public:
  Stream() { CU(StreamCreate(&stream_, cu::non_blocking)); }
  Stream(const Stream &) = delete;
  ~Stream() { CU(StreamDestroy(stream_)); }
  operator cu::Stream() const { return stream_; }
  void wait() const { CU(StreamSynchronize(stream_)); }

private:
  cu::Stream stream_ = nullptr;
};
