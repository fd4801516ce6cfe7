// pinned_upload and pinned_download beside the driver's own copies.
#include "checked.hpp"
#include "rows.hpp"

#include <memory>
#include <numeric>
#include <random>

namespace {

using Copy = std::function<void(bool up, char *host, size_t size)>;

Copy through(const Copier &copier, const Bench &bench) {
  return [&](bool up, char *host, size_t size) {
    check(up ? pinned_upload(copier, bench.pointer(), host, size, bench.stream)
             : pinned_download(copier, host, bench.pointer(), size, bench.stream));
  };
}

Copy asynchronously(const Bench &bench) {
  return [&](bool up, char *host, size_t size) {
    up ? CU(MemcpyHtoDAsync(bench.device, host, size, bench.stream))
       : CU(MemcpyDtoHAsync(host, bench.device, size, bench.stream));
  };
}

std::function<double()> timed(const Bench &bench, const Copy &copy, bool up, char *host, size_t size) {
  return [=, &bench] { return bench.either_way(up, host, size, [&] { copy(up, host, size); }); };
}

// Memory from malloc, and a block of ours, with the same data as the GPU.
struct Sources {
  explicit Sources(const Bench &bench) { fill(pageable.get(), GiB), fill(pinned, GiB), bench.fill_device(GiB); }
  ~Sources() { check(pinned_free_sync(pinned)); }
  std::unique_ptr<char[]> pageable{new char[GiB]};
  char *pinned = static_cast<char *>(PinnedAlloc().get(GiB));
};

// A spinning thread on each CPU that the process may use.
class BusyCpus {
public:
  BusyCpus() {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
      if (CPU_ISSET(cpu, &allowed)) threads_.emplace_back([this, cpu] { spin_on(cpu); });
    while (spinning_ < threads_.size()) std::this_thread::yield();
  }
  ~BusyCpus() {
    done_ = true;
    for (std::thread &thread : threads_) thread.join();
  }
  size_t count() const { return threads_.size(); }

private:
  void spin_on(int cpu) {
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(cpu, &own);
    sched_setaffinity(0, sizeof own, &own);
    spinning_++;
    while (!done_) continue;
  }

  std::atomic<size_t> spinning_ = 0;
  std::atomic<bool> done_ = false;
  std::vector<std::thread> threads_;
};

double mean(const std::vector<double> &values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / double(values.size());
}

} // namespace

void pageable_gibibyte() {
  const Bench bench(GiB);
  const Sources sources(bench);
  const Copier copier, cached(PINNED_CACHED_STORES), streaming(PINNED_STREAMING_STORES);
  const Copy plain = [&](bool up, char *host, size_t size) {
    up ? CU(MemcpyHtoD(bench.device, host, size)) : CU(MemcpyDtoH(host, bench.device, size));
    CU(StreamSynchronize(nullptr));
  };
  std::printf("1 GiB of pageable memory, GB/s; %u threads, %.0f MiB of staging\n", copier.stats().threads,
              double(copier.stats().staging_bytes) / MiB);
  for (bool up : {true, false}) {
    std::vector<std::function<double()>> contenders = {timed(bench, asynchronously(bench), up, sources.pinned, GiB)};
    for (const Copy &copy : {plain, through(copier, bench), through(cached, bench), through(streaming, bench)})
      contenders.push_back(timed(bench, copy, up, sources.pageable.get(), GiB));
    const auto time = in_turns(5, contenders);
    auto rate = [&](int i) { return GiB / time[i] / 1e9; };
    std::printf(
        "  %-4s copier %.1f  cuMemcpy %.1f (%.2fx)  link %.1f (%.0f%%)  with memcpy %.1f, streaming stores %.1f\n",
        up ? "up" : "down", rate(2), rate(1), time[1] / time[2], rate(0), 100 * time[0] / time[2], rate(3), rate(4));
  }
}

void every_size() {
  const Bench bench(GiB);
  const Sources sources(bench);
  const Copier copier;
  std::puts("A copy and the wait for it, us: copier / cuMemcpyAsync; * is slower by over 10% and over 1 us\n"
            "  size          pageable up       pageable down           pinned up         pinned down");
  for (size_t size = KiB; size <= GiB; size *= size < 16 * MiB ? 2 : 4) {
    std::printf("  %-8s", size_name(size).c_str());
    for (char *host : {sources.pageable.get(), sources.pinned})
      for (bool up : {true, false}) {
        const auto time = in_turns(size <= MiB        ? 301
                                   : size <= 16 * MiB ? 21
                                                      : 3,
                                   {timed(bench, through(copier, bench), up, host, size),
                                    timed(bench, asynchronously(bench), up, host, size)});
        const bool slower = time[0] > std::max(1.1 * time[1], time[1] + 1e-6);
        std::printf(" %8.1f /%8.1f%c", time[0] * 1e6, time[1] * 1e6, slower ? '*' : ' ');
      }
    std::puts("");
  }
}

void copies_in_a_burst() {
  constexpr size_t total = 256 * MiB;
  const Bench bench(total);
  const Pageable memory(total);
  const Copier copier;
  fill(memory.get(), total), bench.fill_device(total);
  std::puts("Pageable copies one after another, over 256 MiB, GB/s");
  for (size_t size : {512 * KiB, MiB})
    for (bool up : {true, false}) {
      auto each = [&](auto copy) {
        for (size_t at = 0; at < total; at += size) copy(memory.get() + at, at);
      };
      auto ours = [&](char *host, size_t at) {
        check(up ? pinned_upload(copier, bench.pointer() + at, host, size, bench.stream)
                 : pinned_download(copier, host, bench.pointer() + at, size, bench.stream));
      };
      auto plain = [&](char *host, size_t at) {
        up ? CU(MemcpyHtoD(bench.device + at, host, size)) : CU(MemcpyDtoH(host, bench.device + at, size));
      };
      auto queued = [&](char *host, size_t at) {
        up ? CU(MemcpyHtoDAsync(bench.device + at, host, size, bench.stream))
           : CU(MemcpyDtoHAsync(host, bench.device + at, size, bench.stream));
      };
      auto burst = [&](const std::function<void()> &run) { return bench.either_way(up, memory.get(), total, run); };
      const auto time = in_turns(5, {[&] { return burst([&] { each(ours); }); },
                                     [&] { return burst([&] { each(plain), CU(StreamSynchronize(nullptr)); }); },
                                     [&] { return burst([&] { each(queued); }); }});
      std::printf("  %-7s %-4s copier %4.1f  cuMemcpy %4.1f  cuMemcpyAsync %4.1f  (%.2fx the better)\n",
                  size_name(size).c_str(), up ? "up" : "down", total / time[0] / 1e9, total / time[1] / 1e9,
                  total / time[2] / 1e9, std::min(time[1], time[2]) / time[0]);
    }
}

void on_busy_cpus() {
  constexpr size_t largest = 256 * MiB;
  const Bench bench(largest);
  const Pageable memory(largest);
  const Copier copier;
  fill(memory.get(), largest), bench.fill_device(largest);
  const BusyCpus busy;
  std::mt19937 random(1);
  std::printf("A pageable copy and the wait for it while %zu CPUs spin, us: copier / cuMemcpyAsync\n", busy.count());
  for (size_t size = 4 * KiB; size <= largest; size *= 4)
    for (bool up : {true, false}) {
      const int rounds = size <= MiB ? 101 : size <= 16 * MiB ? 41 : 5;
      // Without a random delay the turns fall into step with the time slices, and one contender is always interrupted.
      auto delayed = [&](const Copy &copy) {
        return [&, sample = timed(bench, copy, up, memory.get(), size)] {
          const auto delay = std::chrono::microseconds(size < MiB ? 0 : random() % 4000);
          for (const auto end = std::chrono::steady_clock::now() + delay; std::chrono::steady_clock::now() < end;)
            continue;
          return sample();
        };
      };
      const auto time = samples_in_turns(rounds, {delayed(through(copier, bench)), delayed(asynchronously(bench))});
      auto print = [](const char *name, double ours, double driver) {
        std::printf("  %s %8.1f /%8.1f (%.2fx the time)", name, ours * 1e6, driver * 1e6, ours / driver);
      };
      std::printf("  %-7s %-4s", size_name(size).c_str(), up ? "up" : "down");
      print("median", quantile(time[0], 0.5), quantile(time[1], 0.5));
      print("mean", mean(time[0]), mean(time[1]));
      std::puts("");
    }
}
