// The work that is measured. Each workload runs unchanged on every allocator.
#pragma once

#include "measure.hpp"

#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

constexpr size_t warm_sizes[] = {256, 4 * KiB, 64 * KiB, MiB};

enum class Cores { bound, unbound };

// Nanoseconds for each call of work(i, stream), as the mean of threads that each have an idle stream.
template <class Work> double cost_on_threads(int threads, Cores cores, double warm_up_seconds, Work &&work) {
  return median_of(5, [&] {
    std::vector<double> costs(threads);
    on_threads(threads, [&](int thread, auto start) {
      const Stream stream;
      auto call = [&](size_t i) { work(i, stream); };
      if (cores == Cores::bound) take_core(thread);
      start();
      time_each(warm_up_seconds, call);
      costs[thread] = time_each(0.08, call);
      stream.wait();
    });
    return std::accumulate(costs.begin(), costs.end(), 0.0) / threads;
  });
}

// Nanoseconds for an acquire and a release. Size 0 mixes 256 B to 1 MiB.
template <class Allocator, bool on_stream = false>
double warm_pair(size_t size, int threads, Cores cores = Cores::bound) {
  Allocator allocator;
  std::array<size_t, 64> sizes;
  for (size_t i = 0; i < sizes.size(); i++) sizes[i] = size ? size : size_t{256} << (i * 5 % 13);
  return cost_on_threads(threads, cores, on_stream ? 0.06 : 0.02, [&](size_t i, [[maybe_unused]] cu::Stream stream) {
    if constexpr (on_stream)
      allocator.put(allocator.get(sizes[i % sizes.size()], stream), stream);
    else
      allocator.put(allocator.get(sizes[i % sizes.size()]));
  });
}

// The pair on a stream at 4 KiB, on eight threads that the system places.
template <class Allocator> double unbound_pair() { return warm_pair<Allocator, true>(4 * KiB, 8, Cores::unbound); }

// Nanoseconds for each block of a step that acquires 16 blocks of 256 B to 32 KiB, and releases them on a stream.
template <class Allocator> double step_block(int threads) {
  constexpr size_t count = 16;
  Allocator allocator;
  auto step = [&](size_t, cu::Stream stream) {
    typename Allocator::Block blocks[count];
    for (size_t i = 0; i < count; i++) blocks[i] = allocator.get(size_t{256} << i % 8);
    allocator.put_many(blocks, count, stream);
  };
  return cost_on_threads(threads, Cores::unbound, 0.06, step) / count;
}

// The pair at each of warm_sizes and then mixed, on one thread and then on eight.
template <class Allocator, bool on_stream = false> std::vector<double> warm_pairs() {
  std::vector<double> costs;
  for (int threads : {1, 8}) {
    for (size_t size : warm_sizes) costs.push_back(warm_pair<Allocator, on_stream>(size, threads));
    costs.push_back(warm_pair<Allocator, on_stream>(0, threads));
  }
  return costs;
}

// Nanoseconds for each block that one thread acquires and another releases, through a ring that is passed in batches.
template <class Allocator> double handoff(size_t size) {
  constexpr size_t ring_size = 256, batch = 32, count = 400000 / batch * batch;
  Allocator allocator;
  std::vector<typename Allocator::Block> ring(ring_size);
  auto run = [&] {
    alignas(128) std::atomic<size_t> produced = 0;
    alignas(128) std::atomic<size_t> consumed = 0;
    double elapsed = 0;
    on_threads(2, [&](int thread, auto start) {
      take_core(thread);
      start();
      const double took = seconds([&] {
        for (size_t done = 0; done < count; done += batch) {
          while (thread == 0 ? done + batch > consumed + ring_size : done == produced) continue;
          for (size_t i = done; i < done + batch; i++)
            thread == 0 ? void(ring[i % ring_size] = allocator.get(size))
                        : allocator.put(std::move(ring[i % ring_size]));
          (thread == 0 ? produced : consumed).store(done + batch, std::memory_order_release);
        }
      });
      if (thread == 1) elapsed = took;
    });
    return elapsed * 1e9 / count;
  };
  run();
  return median_of(3, run);
}

// Milliseconds to get 4 GiB when nothing is cached.
template <class Allocator> double cold_allocation() {
  Allocator allocator;
  return median_of(5, [&] {
    typename Allocator::Block block;
    const double took = seconds([&] { block = allocator.get(4 * GiB); });
    allocator.put(std::move(block));
    allocator.trim();
    return took * 1e3;
  });
}

// Milliseconds to get 8 GiB when nothing is cached: as one block, and as a model's weights of 8 to 224 MiB.
template <class Allocator> std::vector<double> model_pinning_times() {
  constexpr size_t layer_mib[] = {128, 16, 16, 128, 224, 224, 224, 56, 8};
  std::vector<size_t> weights;
  for (int layer = 0; layer < 8; layer++)
    for (size_t mib : layer_mib) weights.push_back(mib * MiB);
  Allocator allocator;
  std::vector<double> times;
  for (const std::vector<size_t> &sizes : {std::vector<size_t>{8 * GiB}, weights})
    times.push_back(median_of(5, [&] {
      std::vector<typename Allocator::Block> blocks;
      const double took = seconds([&] {
        for (size_t size : sizes) blocks.push_back(allocator.get(size));
      });
      for (auto &block : blocks) allocator.put(std::move(block));
      allocator.trim();
      return took * 1e3;
    }));
  return times;
}

// The worst launch of another thread in milliseconds, while 2 GiB is got and given back beside a kernel that runs for
// that long, or for two seconds if giving back waits for it.
template <class Allocator> double worst_launch() {
  const cu::WaitKernel kernel;
  volatile uint32_t *flags = nullptr;
  CU(MemHostAlloc((void **)&flags, 2 * sizeof *flags, 0));
  const Stream long_running, probing;
  return median_of(3, [&] {
    Allocator allocator;
    flags[0] = 0, flags[1] = 1;
    kernel.launch(&flags[0], long_running);
    kernel.launch(&flags[1], probing);
    probing.wait();
    std::atomic<bool> returning = false, done = false;
    double worst = 0;
    on_threads(3, [&](int thread, auto start) {
      start();
      if (thread == 0) {
        std::vector<typename Allocator::Block> blocks;
        for (int i = 0; i < 8; i++) blocks.push_back(allocator.get(256 * MiB));
        returning = true;
        for (auto &block : blocks) allocator.put(std::move(block));
        allocator.trim();
        done = true;
      } else if (thread == 1) {
        while (!done) worst = std::max(worst, seconds([&] { kernel.launch(&flags[1], probing), probing.wait(); }));
      } else {
        for (int waited = 0; !done && waited < 2000; waited += returning)
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        flags[0] = 1;
      }
    });
    long_running.wait();
    return worst * 1e3;
  });
}

// Peak held over peak asked, with 256 live blocks of log-uniform sizes from 4 KiB to 64 MiB, replaced 20,000 times.
template <class Allocator> double churn_ratio(unsigned seed) {
  constexpr size_t live_blocks = 256;
  Allocator allocator;
  std::mt19937_64 random(seed);
  std::vector<typename Allocator::Block> blocks(live_blocks);
  std::vector<size_t> sizes(live_blocks);
  size_t asked = 0, peak_asked = 0;
  for (size_t step = 0; step < live_blocks + 20000; step++) {
    const size_t slot = step < live_blocks ? step : random() % live_blocks;
    if (sizes[slot]) allocator.put(std::move(blocks[slot]));
    asked -= sizes[slot];
    sizes[slot] = size_t(std::exp2(12 + 14 * std::ldexp(double(random() >> 11), -53)));
    blocks[slot] = allocator.get(sizes[slot]);
    peak_asked = std::max(peak_asked, asked += sizes[slot]);
  }
  for (auto &block : blocks) allocator.put(std::move(block));
  return double(allocator.peak_held()) / double(peak_asked);
}

// GB/s of copies to the GPU and from it, for each block. They take turns, since the link's speed drifts.
inline std::vector<std::array<double, 2>> copy_speeds(const std::vector<void *> &blocks, size_t size) {
  const Stream stream;
  cu::DevicePointer device = 0;
  CU(MemAlloc(&device, size));
  std::vector<std::array<std::vector<double>, 2>> samples(blocks.size());
  for (void *block : blocks) std::generate_n(static_cast<uint64_t *>(block), size / 8, std::mt19937_64(1));
  for (int round = 0; round < 31; round++)
    for (size_t i = 0; i < blocks.size(); i++)
      for (int down : {0, 1})
        samples[i][down].push_back(double(size) / 1e9 / seconds([&] {
                                     down ? CU(MemcpyDtoHAsync(blocks[i], device, size, stream))
                                          : CU(MemcpyHtoDAsync(device, blocks[i], size, stream));
                                     stream.wait();
                                   }));
  CU(MemFree(device));
  std::vector<std::array<double, 2>> speeds;
  for (auto &[up, down] : samples) speeds.push_back({quantile(up, 0.5), quantile(down, 0.5)});
  return speeds;
}

// Nanoseconds for each call among `count` live 256 B blocks: as all are acquired and then released in random order, and
// as random ones are replaced.
template <class Allocator> std::array<double, 2> crowded_call(size_t count) {
  Allocator allocator;
  std::vector<typename Allocator::Block> blocks(count);
  std::mt19937_64 random(1);
  auto fill = [&] {
    const double took =
        seconds([&] { std::generate(blocks.begin(), blocks.end(), [&] { return allocator.get(256); }); });
    std::shuffle(blocks.begin(), blocks.end(), random);
    return took;
  };
  auto drain = [&] {
    return seconds([&] {
      for (auto &block : blocks) allocator.put(std::move(block));
    });
  };
  auto replace = [&](size_t i) {
    allocator.put(std::move(blocks[i % count]));
    blocks[i % count] = allocator.get(256);
  };
  fill();
  const double replacing = median_of(3, [&] { return time_each(0.2, replace) / 2; });
  drain();
  return {median_of(3,
                    [&] {
                      const double filling = fill();
                      return (filling + drain()) * 1e9 / double(2 * count);
                    }),
          replacing};
}
