// Data that lies in memory in pieces, with a gap after each that a copy must leave alone.
#pragma once

#include "checked.hpp"

#include <numeric>
#include <random>

class Pieces {
public:
  // `total` bytes of the data, from `position` on, in pieces of `size` that start `pitch` apart.
  Pieces(size_t total, size_t size, size_t pitch, size_t position = 0)
      : size(size), pitch(pitch), position_(position), places_(total / size) {
    std::iota(places_.begin(), places_.end(), 0);
  }
  void shuffle() { std::shuffle(places_.begin(), places_.end(), std::mt19937(1)); }

  size_t count() const { return places_.size(); }
  size_t extent() const { return count() * pitch; }
  size_t offset(size_t index) const { return places_[index] * pitch; }

  void fill(char *memory) const {
    each([&](size_t offset, size_t bytes, size_t position, size_t) { ::fill(memory + offset, bytes, position); });
  }
  void fill_device(const Bench &bench) const {
    fill(bench.mirror);
    CU(MemcpyHtoDAsync(bench.device, bench.mirror, extent(), bench.stream)), bench.stream.wait();
  }

  // The memory was poisoned before the copy, or else held `in_gaps`.
  void expect(const char *memory, char in_gaps = '\xEE') const {
    const std::vector<char> untouched(pitch - size + 1, in_gaps);
    each([&](size_t offset, size_t bytes, size_t position, size_t gap) {
      ::expect(memory + offset, bytes, position);
      require(std::memcmp(memory + offset + bytes, untouched.data(), gap) == 0, "A copy wrote between its pieces.");
    });
  }

  // The seconds until the stream is past `copy`, which brings the pieces to the GPU.
  double to_device(const Bench &bench, const std::function<void()> &copy) const {
    bench.poison_device(extent());
    const double time = seconds([&] { copy(), bench.stream.wait(); });
    bench.read_device(extent()), expect(bench.mirror);
    return time;
  }

  // The same for a copy to `host`.
  double to_host(const Bench &bench, char *host, const std::function<void()> &copy) const {
    poison(host, extent());
    const double time = seconds([&] { copy(), bench.stream.wait(); });
    expect(host);
    return time;
  }

  const size_t size, pitch;

private:
  // Runs work(offset, bytes, position, gap) on several threads, over runs that each lie in one piece.
  template <class Work> void each(Work work) const {
    in_parts(count() * size, [&](size_t start, size_t length) {
      for (size_t at = start, bytes; at < start + length; at += bytes) {
        const size_t within = at % size;
        bytes = std::min(size - within, start + length - at);
        work(offset(at / size) + within, bytes, position_ + at, within + bytes == size ? pitch - size : 0);
      }
    });
  }

  size_t position_;
  std::vector<size_t> places_;
};
