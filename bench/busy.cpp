// What a release and a recorded use cost while the GPU is behind on many streams.
#include "peers.hpp"
#include "rows.hpp"

#include <future>
#include <numeric>

namespace {

constexpr size_t block_size = 4 * KiB, calls_per_round = 2048;
constexpr int rounds = 5;

class BusyStreams {
public:
  explicit BusyStreams(size_t count) : streams_(count) { CU(MemHostAlloc(&flag_, sizeof(uint32_t), 0)); }
  ~BusyStreams() { CU(MemFreeHost(flag_)); }

  // Holds up every stream with a waiting kernel, and calls step(stream) for each in turn. Returns how many steps ended
  // while the streams were busy. The driver blocks a caller whose queue is full, so a stalled round is cut short.
  template <class Step> size_t run(Step &&step) const {
    auto *const flag = static_cast<volatile uint32_t *>(flag_);
    *flag = 0;
    std::atomic<size_t> done = 0;
    std::promise<void> ended;
    std::thread watchdog([&, end = ended.get_future()] {
      size_t seen = 0;
      while (end.wait_for(std::chrono::seconds(1)) == std::future_status::timeout && done != seen) seen = done;
      *flag = 1;
    });
    for (const Stream &stream : streams_) kernel_.launch(flag, stream);
    while (done < calls_per_round) {
      step(streams_[done % streams_.size()]);
      if (*flag) break;
      done++;
    }
    ended.set_value();
    watchdog.join();
    for (const Stream &stream : streams_) stream.wait();
    return done;
  }

private:
  cu::WaitKernel kernel_;
  std::vector<Stream> streams_;
  void *flag_ = nullptr;
};

void print(const char *what, const std::vector<double> &times) {
  const double mean = std::accumulate(times.begin(), times.end(), 0.0) / double(times.size());
  std::printf("  %s %6.2f / %7.2f", what, times.empty() ? mean : quantile(times, 0.5) * 1e6, mean * 1e6);
}

void measure(size_t count) {
  const BusyStreams streams(count);
  PinnedPool pool;
  pool.reserve(4 * calls_per_round * block_size);
  std::vector<double> pairs, releases, uses;
  for (int round = -1; round < rounds; round++) {
    size_t kept_pairs = pairs.size(), kept_uses = uses.size();
    kept_pairs += streams.run([&](cu::Stream stream) {
      void *block = nullptr;
      const double acquire = seconds([&] { block = pool.get(block_size); });
      releases.push_back(seconds([&] { pool.put(block, stream); }));
      pairs.push_back(acquire + releases.back());
    });

    void *shared = pool.get(block_size);
    kept_uses += streams.run(
        [&](cu::Stream stream) { uses.push_back(seconds([&] { check(pinned_record_use(shared, stream)); })); });
    pool.put(shared);
    // This collects the round's blocks, so that the next starts with none pending.
    pool.stats();

    // The first round only warms up.
    if (round < 0) kept_pairs = kept_uses = 0;
    pairs.resize(kept_pairs);
    releases.resize(kept_pairs);
    uses.resize(kept_uses);
  }
  std::printf("  %3zu streams", count);
  print("acquire and release", pairs);
  print("release", releases);
  print("pinned_record_use", uses);
  std::printf("  (%zu and %zu calls)\n", pairs.size(), uses.size());
}

} // namespace

void busy_streams() {
  std::puts("4 KiB blocks on busy streams in turn, and one block on all of them: median / mean, us");
  for (size_t count : {1, 33, 256}) measure(count);
}
