// Blocks by number, beside one contiguous copy, the driver's batch call and a 2D copy for each block.
#include "checked.hpp"
#include "driver_copies.hpp"
#include "rows.hpp"

#include <numeric>
#include <random>

namespace {

// `count` pairs are picked at random among the `blocks` of each end.
constexpr size_t count = 512, blocks = 640, planes = 64, longest_piece = 32 * KiB;
constexpr size_t most_bytes = blocks * planes * longest_piece;

// The seconds that one way of copying takes, over several rounds.
class Timings {
public:
  explicit Timings(int calls_in_a_row) : calls_in_a_row_(calls_in_a_row) {}
  // Makes the copy five times, and waits for each.
  void add_round(const std::function<void()> &copy, const Stream &stream) {
    for (int i = 0; i < 5; i++) {
      double call = 0;
      copies_.push_back(seconds([&] { call = seconds(copy), stream.wait(); }));
      calls_after_waits_.push_back(call);
    }
    // A wait of milliseconds leaves the CPU's caches cold, so the calls are also timed one after another.
    for (int i = 0; i < calls_in_a_row_; i++) calls_.push_back(seconds(copy));
    stream.wait();
  }
  double copy() const { return quantile(copies_, 0.5); }
  double call() const { return quantile(calls_, 0.5); }
  double call_after_wait() const { return quantile(calls_after_waits_, 0.5); }

private:
  int calls_in_a_row_;
  std::vector<double> copies_, calls_, calls_after_waits_;
};

// A host block holds a piece of each plane, and the GPU has an array for each plane.
class Cache {
public:
  Cache(const Bench &bench, const Copier &copier, char *host, size_t piece, bool up)
      : bench_(bench), host_(host), piece_(piece), up_(up) {
    std::vector<pinned_plane_t> all;
    for (size_t plane = 0; plane < planes; plane++)
      all.push_back({host + plane * piece, planes * piece, bench.pointer() + plane * blocks * piece, piece, piece});
    pinned_layout_config_t config = PINNED_INIT(pinned_layout_config_t);
    config.planes = all.data(), config.plane_count = planes, config.host_blocks = config.device_blocks = blocks;
    check(pinned_layout_create(copier, &config, &layout_));

    std::mt19937 random(1);
    for (std::vector<int64_t> &ids : ids_) {
      ids.resize(blocks);
      std::iota(ids.begin(), ids.end(), 0), std::shuffle(ids.begin(), ids.end(), random);
    }
    CU(MemAlloc(&ids_on_gpu_, 2 * count * sizeof(int64_t)));
    for (size_t end : {0, 1})
      CU(MemcpyHtoDAsync(ids_on_gpu_ + end * count * sizeof(int64_t), ids_[end].data(), count * sizeof(int64_t),
                         bench.stream));
    for (size_t pair = 0; pair < count; pair++)
      for (size_t plane = 0; plane < planes; plane++) {
        void *on_host = host + host_offset(pair, plane), *on_gpu = bench.pointer() + device_offset(pair, plane);
        to_.push_back(up ? on_gpu : on_host), from_.push_back(up ? on_host : on_gpu);
      }
    up ? fill(host, size()) : bench.fill_device(size());
  }
  Cache(const Cache &) = delete;
  ~Cache() { check(pinned_layout_destroy(layout_)), CU(MemFree(ids_on_gpu_)); }

  size_t bytes() const { return count * planes * piece_; }

  void by_number(bool ids_on_gpu) const {
    const int64_t *on_gpu = reinterpret_cast<const int64_t *>(ids_on_gpu_);
    pinned_blocks_t pairs = PINNED_INIT(pinned_blocks_t);
    pairs.host_ids = ids_on_gpu ? on_gpu : ids_[0].data();
    pairs.device_ids = ids_on_gpu ? on_gpu + count : ids_[1].data();
    pairs.count = count;
    check((up_ ? pinned_upload_blocks : pinned_download_blocks)(layout_, &pairs, bench_.stream));
  }

  void by_batch_call() {
    const int in_stream_order[6] = {1};
    size_t first = 0, failed = 0;
    CU(MemcpyBatchAsync(to_.data(), from_.data(), sizes_.data(), to_.size(), in_stream_order, &first, 1, &failed,
                        bench_.stream));
  }

  void by_2d_copies() const {
    for (size_t pair = 0; pair < count; pair++) {
      char *const host = host_ + host_offset(pair, 0), *const device = bench_.pointer() + device_offset(pair, 0);
      driver_copy_2d(up_, host, piece_, device, blocks * piece_, piece_, planes, bench_.stream);
    }
  }

  // Times one round of `copy`, and checks the bytes.
  void time(Timings &timings, const std::function<void()> &copy) const {
    up_ ? bench_.poison_device(size()) : poison(host_, size());
    timings.add_round(copy, bench_.stream);
    if (up_) bench_.read_device(size());
    in_parts(bytes(), [&](size_t offset, size_t length) {
      for (size_t index = offset / piece_; index < (offset + length) / piece_; index++) {
        const size_t host = host_offset(index / planes, index % planes);
        const size_t device = device_offset(index / planes, index % planes);
        up_ ? expect(bench_.mirror + device, piece_, host) : expect(host_ + host, piece_, device);
      }
    });
  }

  // The same for one copy of as many bytes.
  void time_contiguous(Timings &timings) const {
    auto copy = [&] {
      up_ ? CU(MemcpyHtoDAsync(bench_.device, host_, bytes(), bench_.stream))
          : CU(MemcpyDtoHAsync(host_, bench_.device, bytes(), bench_.stream));
    };
    auto round = [&] { timings.add_round(copy, bench_.stream); };
    up_ ? bench_.upload(bytes(), round) : bench_.download(host_, bytes(), round);
  }

private:
  size_t size() const { return blocks * planes * piece_; }
  size_t host_offset(size_t pair, size_t plane) const { return (size_t(ids_[0][pair]) * planes + plane) * piece_; }
  size_t device_offset(size_t pair, size_t plane) const { return (plane * blocks + size_t(ids_[1][pair])) * piece_; }

  const Bench &bench_;
  char *host_;
  size_t piece_;
  bool up_;
  pinned_layout_t *layout_ = nullptr;
  std::vector<int64_t> ids_[2]; // The host's, and the GPU's.
  cu::DevicePointer ids_on_gpu_ = 0;
  std::vector<void *> to_;
  std::vector<const void *> from_;
  std::vector<size_t> sizes_ = std::vector<size_t>(count * planes, piece_);
};

} // namespace

void blocks_by_number() {
  const Bench bench(most_bytes);
  const Copier copier;
  char *host = static_cast<char *>(PinnedAlloc().get(most_bytes));
  std::puts("512 blocks of 64 planes, by the size of a plane's piece. GB/s, and the caller's time");
  for (size_t piece : {size_t{256}, KiB, 8 * KiB, longest_piece})
    for (bool up : {true, false}) {
      Cache cache(bench, copier, host, piece, up);
      Timings by_number[] = {Timings(5), Timings(5)}, contiguous(5), strided(0), batch(0);
      for (int round = 0; round < (piece <= KiB ? 7 : 3); round++) {
        for (bool ids_on_gpu : {false, true}) cache.time(by_number[ids_on_gpu], [&] { cache.by_number(ids_on_gpu); });
        cache.time_contiguous(contiguous);
        cache.time(strided, [&] { cache.by_2d_copies(); });
        cache.time(batch, [&] { cache.by_batch_call(); });
      }
      auto rate = [&](const Timings &timings) { return cache.bytes() / timings.copy() / 1e9; };
      std::printf(
          "  %-6s %-4s contiguous %4.1f (%.1f us, after a wait %.0f)  a 2D copy each %4.1f  cuMemcpyBatchAsync %4.1f\n",
          size_name(piece).c_str(), up ? "up" : "down", rate(contiguous), 1e6 * contiguous.call(),
          1e6 * contiguous.call_after_wait(), rate(strided), rate(batch));
      for (bool ids_on_gpu : {false, true}) {
        const Timings &ours = by_number[ids_on_gpu];
        std::printf(
            "    ids on the %-4s %4.1f (%.0f%% of contiguous, %5.2fx the faster peer)  %4.1f us, after a wait %.0f\n",
            ids_on_gpu ? "GPU" : "host", rate(ours), 100 * rate(ours) / rate(contiguous),
            rate(ours) / std::max(rate(strided), rate(batch)), 1e6 * ours.call(), 1e6 * ours.call_after_wait());
      }
    }
  check(pinned_free_sync(host));
}
