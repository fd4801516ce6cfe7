// A serving step: many threads fill blocks, upload them and release them on their streams, and the GPU checks every
// byte.
#pragma once

#include "measure.hpp"

#include <cmath>
#include <fstream>
#include <random>
#include <unistd.h>

// Counts the 64-bit words that are not `first` plus their index.
class CheckKernel {
public:
  CheckKernel() {
    cu::Handle module = nullptr;
    CU(ModuleLoadData(&module, R"(
      .version 7.0
      .target sm_70
      .address_size 64
      .visible .entry count_wrong(.param .u64 words, .param .u64 count, .param .u64 first, .param .u64 wrong) {
        .reg .u32 block, thread;
        .reg .u64 base, end, seed, counter, index, address, word;
        .reg .pred yes;
        ld.param.u64 base, [words];
        ld.param.u64 end, [count];
        ld.param.u64 seed, [first];
        ld.param.u64 counter, [wrong];
        mov.u32 block, %ctaid.x;
        mov.u32 thread, %tid.x;
        mad.lo.u32 thread, block, 256, thread;
        cvt.u64.u32 index, thread;
        setp.ge.u64 yes, index, end;
        @yes ret;
        mad.lo.u64 address, index, 8, base;
        ld.u64 word, [address];
        sub.u64 word, word, index;
        setp.ne.u64 yes, word, seed;
        @yes red.add.u64 [counter], 1;
        ret;
      })"));
    CU(ModuleGetFunction(&function_, module, "count_wrong"));
    CU(MemHostAlloc(reinterpret_cast<void **>(&wrong_), sizeof *wrong_, 0));
    *wrong_ = 0;
  }

  void launch(cu::DevicePointer words, uint64_t count, uint64_t first, cu::Stream stream) {
    void *arguments[] = {&words, &count, &first, &wrong_};
    CU(LaunchKernel(function_, unsigned((count + 255) / 256), 1, 1, 256, 1, 1, 0, stream, arguments, nullptr));
  }

  uint64_t wrong() const { return *wrong_; }

private:
  cu::Handle function_ = nullptr;
  uint64_t *wrong_ = nullptr;
};

enum ServingFigure {
  median_us,
  p99_us,
  worst_us,
  release_us,
  total_s,
  wrong_words,
  held_early,
  held_late,
  rss_early,
  rss_late,
  serving_figures
};

// 32 threads each run steps of 32 blocks, and wait for their stream after each. Fifteen blocks in sixteen are
// log-uniform from 1 KiB to 1 MiB, and the rest from there to 64 MiB. Memory is read after a fifth and near the end.
template <class Allocator> std::vector<double> serve(Allocator &allocator, size_t blocks) {
  constexpr size_t threads = 32, step = 32;
  constexpr unsigned sleeping_without_timing = 3;
  CheckKernel kernel;
  std::vector<double> figures(serving_figures), latencies(blocks / threads * threads), releases(latencies);
  const size_t each = latencies.size() / threads;
  std::vector<cu::DevicePointer> buffers(threads);
  for (auto &buffer : buffers) CU(MemAlloc(&buffer, 64 * MiB));
  figures[total_s] = seconds([&] {
    on_threads(threads, [&](size_t thread, auto start) {
      const Stream stream;
      cu::Handle step_done = nullptr;
      CU(EventCreate(&step_done, sleeping_without_timing));
      std::mt19937_64 random(thread);
      start();
      for (size_t i = 0; i < each; i++) {
        const double share = std::generate_canonical<double, 53>(random);
        const uint64_t words = uint64_t(std::exp2(random() % 16 ? 10 + 10 * share : 20 + 6 * share)) / 8,
                       first = random();
        typename Allocator::Block block;
        latencies[thread * each + i] = 1e6 * seconds([&] { block = allocator.get_waiting(words * 8); });
        auto *host = static_cast<uint64_t *>(Allocator::address(block));
        for (uint64_t word = 0; word < words; word++) host[word] = first + word;
        CU(MemcpyHtoDAsync(buffers[thread], host, words * 8, stream));
        releases[thread * each + i] = 1e6 * seconds([&] { allocator.put(std::move(block), stream); });
        kernel.launch(buffers[thread], words, first, stream);
        if (i % step == step - 1) CU(EventRecord(step_done, stream)), CU(EventSynchronize(step_done));
        if (thread == 0 && (i == each / 5 || i == each - each / 20)) {
          figures[i == each / 5 ? held_early : held_late] = double(allocator.peak_held()) / MiB;
          figures[i == each / 5 ? rss_early : rss_late] = resident_mib();
        }
      }
      stream.wait();
    });
  });
  for (auto buffer : buffers) CU(MemFree(buffer));
  figures[median_us] = quantile(latencies, 0.5), figures[p99_us] = quantile(latencies, 0.99),
  figures[worst_us] = quantile(latencies, 1), figures[release_us] = quantile(releases, 0.5);
  figures[wrong_words] = double(kernel.wrong());
  return figures;
}

constexpr size_t serving_blocks = 1000000;
