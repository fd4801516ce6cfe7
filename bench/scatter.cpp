// pinned_copy_batch beside the driver's batch call, and what each costs a matrix product.
#include "checked.hpp"
#include "driver_copies.hpp"
#include "rows.hpp"

#include <numeric>
#include <random>

namespace {

constexpr size_t count = 2048;

// `count` blocks on the host, each paired with a place on the GPU. Both are picked at random among twice as many. The
// host's are parts of one allocation, or else slots of a pool, each of which has its use recorded.
class Scattered {
public:
  Scattered(const Bench &bench, size_t block, bool up, bool pooled) : bench_(bench), block_(block), up_(up) {
    pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
    config.block_size = pooled ? block : 2 * bytes(), config.initial_blocks = pooled ? 2 * count : 1;
    check(pinned_pool_create(&config, &pool_));
    owned_.resize(config.initial_blocks);
    for (void *&slot : owned_) check(pinned_pool_acquire(pool_, config.block_size, &slot));
    for (size_t i = 0; i < slots_.size(); i++)
      slots_[i] = pooled ? owned_[i] : static_cast<char *>(owned_[0]) + i * block;
    std::mt19937 random(1);
    std::iota(places_.begin(), places_.end(), 0);
    std::shuffle(places_.begin(), places_.end(), random), std::shuffle(slots_.begin(), slots_.end(), random);
    for (size_t i = 0; i < count; i++) {
      void *device = bench.pointer() + position(i);
      fill(slots_[i], block, position(i));
      copies_.push_back(up ? pinned_copy_t{device, slots_[i], block} : pinned_copy_t{slots_[i], device, block});
      to_.push_back(copies_[i].dst), from_.push_back(copies_[i].src);
    }
    bench.fill_device(2 * bytes());
  }
  ~Scattered() {
    for (void *slot : owned_) check(pinned_free(slot));
    check(pinned_pool_destroy(pool_));
  }

  size_t bytes() const { return count * block_; }
  void by(const Copier &copier, cu::Stream stream) const {
    check(pinned_copy_batch(copier, copies_.data(), count, stream));
  }
  void by_batch_call(cu::Stream stream) {
    const int in_stream_order[6] = {1};
    size_t first = 0, failed = 0;
    CU(MemcpyBatchAsync(to_.data(), from_.data(), sizes_.data(), count, in_stream_order, &first, 1, &failed, stream));
  }

  double time(const std::function<void()> &copy) const {
    up_ ? bench_.poison_device(2 * bytes()) : each([&](size_t i) { poison(slots_[i], block_); });
    const double time = seconds([&] { copy(), bench_.stream.wait(); });
    if (up_) bench_.read_device(2 * bytes());
    each([&](size_t i) { expect(up_ ? bench_.mirror + position(i) : slots_[i], block_, position(i)); });
    return time;
  }

private:
  size_t position(size_t i) const { return places_[i] * block_; }
  void each(const std::function<void(size_t)> &work) const {
    in_parts(bytes(), [&](size_t offset, size_t size) {
      for (size_t i = offset / block_; i < (offset + size) / block_; i++) work(i);
    });
  }

  const Bench &bench_;
  size_t block_;
  bool up_;
  pinned_pool_t *pool_ = nullptr;
  std::vector<void *> slots_ = std::vector<void *>(2 * count), owned_, to_;
  std::vector<const void *> from_;
  std::vector<size_t> places_ = std::vector<size_t>(2 * count), sizes_ = std::vector<size_t>(count, block_);
  std::vector<pinned_copy_t> copies_;
};

// cuBLAS multiplying two 8192 x 8192 bfloat16 matrices of random values.
class Product {
public:
  static void *find(const char *name) {
    for (const char *library : {"libcublas.so.13", "libcublas.so.12"})
      if (void *opened = dlopen(library, RTLD_NOW)) return dlsym(opened, name);
    return nullptr;
  }

  Product() {
    std::vector<uint16_t> values(3 * side * side);
    std::mt19937 random(1);
    for (uint16_t &value : values) value = 0x3F00 | (random() & 0x80FF);
    CU(MemAlloc(&matrices_, 2 * values.size()));
    CU(MemcpyHtoD(matrices_, values.data(), 2 * values.size()));
    call("cublasCreate_v2", &handle_), call("cublasSetStream_v2", handle_, cu::Stream(stream_));
  }
  ~Product() { call("cublasDestroy_v2", handle_), CU(MemFree(matrices_)); }

  // The seconds that each takes, of many in a row.
  double time() const {
    constexpr int repeats = 100, bfloat16 = 14, in_float = 68, any_algorithm = -1;
    const float one = 1, zero = 0;
    const size_t each = 2 * side * side;
    return seconds([&] {
             for (int i = 0; i < repeats; i++)
               call("cublasGemmEx", handle_, 1, 0, side, side, side, &one, matrices_, bfloat16, side, matrices_ + each,
                    bfloat16, side, &zero, matrices_ + 2 * each, bfloat16, side, in_float, any_algorithm);
             stream_.wait();
           }) /
           repeats;
  }

private:
  template <class... Arguments> static void call(const char *name, Arguments... arguments) {
    require(reinterpret_cast<int (*)(Arguments...)>(find(name))(arguments...) == 0, "cuBLAS failed.");
  }

  static constexpr int side = 8192;
  Stream stream_;
  cu::Handle handle_ = nullptr;
  cu::DevicePointer matrices_ = 0;
};

} // namespace

void scattered_blocks() {
  const Bench bench(2 * count * 256 * KiB);
  const Copier copier;
  void *whole = PinnedAlloc().get(count * 256 * KiB);
  std::puts("2,048 scattered blocks, GB/s");
  for (size_t block : {4 * KiB, 32 * KiB, 256 * KiB})
    for (auto [pooled, up] : {std::pair{false, true}, {false, false}, {true, true}, {true, false}}) {
      Scattered blocks(bench, block, up, pooled);
      const size_t bytes = blocks.bytes();
      fill(whole, bytes);
      auto contiguous = [&] {
        return up ? bench.upload(bytes, [&] { CU(MemcpyHtoDAsync(bench.device, whole, bytes, bench.stream)); })
                  : bench.download(whole, bytes,
                                   [&] { CU(MemcpyDtoHAsync(whole, bench.device, bytes, bench.stream)); });
      };
      const auto time =
          in_turns(21, {[&] { return blocks.time([&] { blocks.by(copier, bench.stream); }); },
                        [&] { return blocks.time([&] { blocks.by_batch_call(bench.stream); }); }, contiguous});
      std::printf("  %-7s %-14s %-4s copier %4.1f  cuMemcpyBatchAsync %4.1f (%5.2fx)  contiguous %4.1f (%.0f%%)\n",
                  size_name(block).c_str(), pooled ? "of a pool" : "of one region", up ? "up" : "down",
                  bytes / time[0] / 1e9, bytes / time[1] / 1e9, time[1] / time[0], bytes / time[2] / 1e9,
                  100 * time[2] / time[0]);
    }
  PinnedAlloc().put(whole);
}

void beside_a_product() {
  std::puts("A bfloat16 product of 8192 x 8192 matrices while 32 KiB blocks are uploaded without pause");
  if (!Product::find("cublasGemmEx")) return void(std::puts("  cuBLAS was not found."));
  const Bench bench(2 * count * 32 * KiB);
  const Copier with_kernel, without(PINNED_NO_KERNEL);
  Scattered blocks(bench, 32 * KiB, true, false);
  const Product product;
  std::vector<double> rates[2];
  auto beside = [&](const Copier &copier, std::vector<double> &rate) {
    std::atomic<bool> done = false;
    double time = 0;
    on_threads(2, [&](int thread, auto start) {
      start();
      if (thread == 0) return void((time = product.time(), done = true));
      size_t bytes = 0;
      const double copying = seconds([&] {
        for (; !done; bytes += blocks.bytes()) blocks.by(copier, bench.stream), bench.stream.wait();
      });
      rate.push_back(bytes / copying / 1e9);
    });
    return time;
  };
  const auto time = in_turns(5, {[&] { return product.time(); }, [&] { return beside(with_kernel, rates[0]); },
                                 [&] { return beside(without, rates[1]); }});
  std::printf("  alone %.3f ms\n", time[0] * 1e3);
  for (int i : {0, 1})
    std::printf("  %-16s %.3f ms (%+.1f%%), copying at %.1f GB/s\n", i ? "PINNED_NO_KERNEL" : "with the kernel",
                time[i + 1] * 1e3, 100 * (time[i + 1] / time[0] - 1), quantile(rates[i], 0.5));
}
