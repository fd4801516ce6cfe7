// Many threads on one copier: whether the total rate holds, and whether each gets its share.
#include "checked.hpp"
#include "rows.hpp"

namespace {

// The threads divide this much memory among them, so the CPU's caches help one thread no more than they help many.
constexpr size_t total = 2 * GiB;

struct Outcome {
  double rate, slowest_over_fastest;
};

// Each thread copies `size` bytes at a time, round and round its own range, until all together have made enough copies.
Outcome compete(const Bench &bench, const Copier &copier, char *host, bool up, size_t size, size_t threads) {
  const size_t range = total / threads, enough = std::max(total / size, 6 * threads);
  const std::vector<Stream> streams(threads);
  std::vector<size_t> copied(threads);
  std::vector<std::chrono::steady_clock::time_point> starts(threads), ends(threads);
  std::atomic<size_t> finished = 0;

  up ? bench.poison_device(total) : poison(host, total);
  on_threads(threads, [&](int thread, auto start) {
    start();
    starts[thread] = std::chrono::steady_clock::now();
    size_t bytes = 0;
    do {
      const size_t at = thread * range + bytes % range;
      check(up ? pinned_upload(copier, bench.pointer() + at, host + at, size, streams[thread])
               : pinned_download(copier, host + at, bench.pointer() + at, size, streams[thread]));
      bytes += size;
    } while (++finished < enough);
    streams[thread].wait();
    ends[thread] = std::chrono::steady_clock::now(), copied[thread] = bytes;
  });

  if (up) bench.read_device(total);
  on_threads(threads, [&](int thread, auto) {
    expect((up ? bench.mirror : host) + thread * range, std::min(copied[thread], range), thread * range);
  });

  const auto first = *std::min_element(starts.begin(), starts.end());
  auto since_first = [&](auto end) { return std::chrono::duration<double>(end - first).count(); };
  std::vector<double> rates;
  for (size_t thread = 0; thread < threads; thread++) rates.push_back(copied[thread] / since_first(ends[thread]));
  return {finished * size / since_first(*std::max_element(ends.begin(), ends.end())) / 1e9,
          quantile(rates, 0) / quantile(rates, 1)};
}

} // namespace

void shared_copier() {
  constexpr size_t thread_counts[] = {1, 16, 32};
  const Bench bench(total);
  const Pageable host(total);
  const Copier copier;
  std::puts("Threads with a stream each on one copier, pageable memory: GB/s in all, and the slowest's share over the "
            "fastest's");
  for (bool up : {true, false}) {
    up ? fill(host.get(), total) : bench.fill_device(total);
    for (size_t size : {4 * MiB, 64 * MiB}) {
      std::vector<double> shares[std::size(thread_counts)];
      Contenders contenders;
      for (size_t i = 0; i < std::size(thread_counts); i++)
        contenders.push_back([&, i] {
          const Outcome outcome = compete(bench, copier, host.get(), up, size, thread_counts[i]);
          return shares[i].push_back(outcome.slowest_over_fastest), outcome.rate;
        });
      const auto rate = in_turns(3, contenders, false);
      std::printf("  %-6s %-4s 1 thread %4.1f", size_name(size).c_str(), up ? "up" : "down", rate[0]);
      for (size_t i = 1; i < rate.size(); i++)
        std::printf("  %zu threads %4.1f (%.0f%%), share %.2f", thread_counts[i], rate[i], 100 * rate[i] / rate[0],
                    quantile(shares[i], 0.5));
      std::puts("");
    }
  }
}
