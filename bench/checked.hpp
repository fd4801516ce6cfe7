// What the rows of copies share: data that is not zeroes, and a check of every byte after each timed copy.
#pragma once

#include "peers.hpp"

#include <functional>

namespace cu {
CU_DECLARE(MemsetD8Async, , DevicePointer, unsigned char, size_t, Stream)
CU_DECLARE(MemcpyHtoD, _v2, DevicePointer, const void *, size_t)
CU_DECLARE(MemcpyDtoH, _v2, void *, DevicePointer, size_t)
} // namespace cu

inline void require(bool condition, const char *otherwise) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", otherwise);
  std::_Exit(1);
}

// Runs work(offset, size) over parts of `size` bytes, on several threads if they are many.
inline void in_parts(size_t size, const std::function<void(size_t, size_t)> &work) {
  constexpr size_t part = 4 * MiB;
  if (size <= 4 * part) return work(0, size);
  std::atomic<size_t> next = 0;
  on_threads(std::min<int>(16, size / part), [&](int, auto) {
    for (size_t offset; (offset = next.fetch_add(part)) < size;) work(offset, std::min(part, size - offset));
  });
}

// The words at byte `position` of an endless stream in which none repeats. Sizes are multiples of 8.
inline uint64_t word_at(size_t position) { return (position + 8) * 0x9E3779B97F4A7C15ull; }

inline void fill(void *memory, size_t size, size_t position = 0) {
  in_parts(size, [=](size_t offset, size_t bytes) {
    for (size_t i = offset; i < offset + bytes; i += 8) static_cast<uint64_t *>(memory)[i / 8] = word_at(position + i);
  });
}

inline void expect(const void *memory, size_t size, size_t position = 0) {
  in_parts(size, [=](size_t offset, size_t bytes) {
    uint64_t wrong = 0;
    for (size_t i = offset; i < offset + bytes; i += 8)
      wrong |= static_cast<const uint64_t *>(memory)[i / 8] ^ word_at(position + i);
    require(wrong == 0, "A copy has wrong bytes.");
  });
}

inline void poison(void *memory, size_t size) {
  in_parts(size, [=](size_t offset, size_t bytes) { std::memset(static_cast<char *>(memory) + offset, 0xEE, bytes); });
}

// Anonymous memory that nothing has touched yet, as malloc gives for a large request.
class Pageable {
public:
  explicit Pageable(size_t size)
      : size_(size), memory_(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    require(memory_ != MAP_FAILED, "There is too little memory.");
  }
  Pageable(const Pageable &) = delete;
  ~Pageable() { munmap(memory_, size_); }
  char *get() const { return static_cast<char *>(memory_); }

private:
  size_t size_;
  void *memory_;
};

class Copier {
public:
  explicit Copier(uint32_t flags = 0) {
    pinned_copier_config_t config = PINNED_INIT(pinned_copier_config_t);
    config.flags = flags;
    check(pinned_copier_create(&config, &copier_));
  }
  Copier(const Copier &) = delete;
  ~Copier() { check(pinned_copier_destroy(copier_)); }
  operator pinned_copier_t *() const { return copier_; }
  pinned_copier_stats_t stats() const {
    pinned_copier_stats_t stats = PINNED_INIT(pinned_copier_stats_t);
    check(pinned_copier_stats(copier_, &stats));
    return stats;
  }

private:
  pinned_copier_t *copier_ = nullptr;
};

// GPU memory and a stream, with pinned memory of the same size to look at it through.
class Bench {
public:
  explicit Bench(size_t size) : mirror(static_cast<char *>(PinnedAlloc().get(size))) { CU(MemAlloc(&device, size)); }
  ~Bench() {
    CU(MemFree(device));
    check(pinned_free_sync(mirror));
  }
  char *pointer() const { return reinterpret_cast<char *>(device); }

  void poison_device(size_t size) const { CU(MemsetD8Async(device, 0xEE, size, stream)), stream.wait(); }
  void read_device(size_t size) const { CU(MemcpyDtoHAsync(mirror, device, size, stream)), stream.wait(); }
  void fill_device(size_t size) const {
    fill(mirror, size), CU(MemcpyHtoDAsync(device, mirror, size, stream)), stream.wait();
  }

  // The seconds until the stream is past `copy`, which brings the first `size` bytes of the data to the GPU.
  double upload(size_t size, const std::function<void()> &copy) const {
    poison_device(size);
    const double time = seconds([&] { copy(), stream.wait(); });
    read_device(size), expect(mirror, size);
    return time;
  }

  // The same for a copy to `host`, after fill_device().
  double download(void *host, size_t size, const std::function<void()> &copy) const {
    poison(host, size);
    const double time = seconds([&] { copy(), stream.wait(); });
    expect(host, size);
    return time;
  }

  // Either of the two.
  double either_way(bool up, void *host, size_t size, const std::function<void()> &copy) const {
    return up ? upload(size, copy) : download(host, size, copy);
  }

  Stream stream;
  cu::DevicePointer device = 0;
  char *mirror;
};

using Contenders = std::vector<std::function<double()>>;

// The samples of each contender, which take turns so that all meet the same noise. The first round only warms up.
inline std::vector<std::vector<double>> samples_in_turns(int rounds, const Contenders &contenders, bool warm = true) {
  std::vector<std::vector<double>> samples(contenders.size());
  for (int round = warm ? -1 : 0; round < rounds; round++)
    for (size_t i = 0; i < contenders.size(); i++)
      if (const double sample = contenders[i](); round >= 0) samples[i].push_back(sample);
  return samples;
}

// The median of each contender's samples.
inline std::vector<double> in_turns(int rounds, const Contenders &contenders, bool warm = true) {
  std::vector<double> medians;
  for (const auto &values : samples_in_turns(rounds, contenders, warm)) medians.push_back(quantile(values, 0.5));
  return medians;
}
