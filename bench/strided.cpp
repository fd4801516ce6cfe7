// pinned_copy_2d, and the same rows as a batch, beside the driver's 2D copy.
#include "driver_copies.hpp"
#include "pieces.hpp"
#include "rows.hpp"

namespace {

constexpr size_t total = 32 * MiB;

// Rows of `width` bytes. On the host, each is followed by a gap of its own size.
class Rows {
public:
  Rows(const Bench &bench, char *host, size_t width, size_t device_pitch, bool up, int repeats)
      : repeats_(repeats), bench_(bench), host_(host), up_(up), on_host_(total, width, 2 * width),
        on_device_(total, width, device_pitch) {
    up ? on_host_.fill(host) : on_device_.fill_device(bench);
    for (size_t row = 0; row < on_host_.count(); row++) {
      char *const near = host + on_host_.offset(row), *const far = bench.pointer() + on_device_.offset(row);
      batch_.push_back(up ? pinned_copy_t{far, near, width} : pinned_copy_t{near, far, width});
    }
  }

  double by_driver() const {
    return time([&] {
      driver_copy_2d(up_, host_, on_host_.pitch, bench_.pointer(), on_device_.pitch, on_host_.size, on_host_.count(),
                     bench_.stream);
    });
  }
  double in_2d(const Copier &copier) const {
    const Pieces &to = up_ ? on_device_ : on_host_, &from = up_ ? on_host_ : on_device_;
    return time([&] {
      check(pinned_copy_2d(copier, batch_[0].dst, to.pitch, batch_[0].src, from.pitch, to.size, to.count(),
                           bench_.stream));
    });
  }
  double as_batch(const Copier &copier) const {
    return time([&] { check(pinned_copy_batch(copier, batch_.data(), batch_.size(), bench_.stream)); });
  }

private:
  double time(const std::function<void()> &copy) const {
    const auto repeat = [&] {
      for (int i = 0; i < repeats_; i++) copy(), bench_.stream.wait();
    };
    return (up_ ? on_device_.to_device(bench_, repeat) : on_host_.to_host(bench_, host_, repeat)) / repeats_;
  }

  // The copies in one sample, each of which is waited for.
  int repeats_;
  const Bench &bench_;
  char *host_;
  bool up_;
  Pieces on_host_, on_device_;
  std::vector<pinned_copy_t> batch_;
};

// Starts a line for each shape, and has `measure` finish it.
void each_shape(const Bench &bench, char *host, int repeats, const std::function<void(const Rows &)> &measure) {
  for (size_t width : {size_t{512}, 2 * KiB, 8 * KiB, 64 * KiB})
    for (bool dense : {true, false})
      for (bool up : {true, false}) {
        std::printf("  %-6s %-7s %-4s", size_name(width).c_str(), dense ? "dense" : "pitched", up ? "up" : "down");
        measure(Rows(bench, host, width, dense ? width : width + 512, up, repeats));
      }
}

double rate(double time) { return total / time / 1e9; }

} // namespace

void strided_rows() {
  const Bench bench(2 * total);
  const Copier copier;

  std::puts("32 MiB of pinned rows, dense or pitched on the GPU, GB/s");
  char *const pinned = static_cast<char *>(PinnedAlloc().get(2 * total));
  // The check of a sample leaves every CPU cache cold, which adds tens of microseconds to the next call.
  each_shape(bench, pinned, 8, [&](const Rows &shape) {
    const auto time = in_turns(9, {[&] { return shape.by_driver(); }, [&] { return shape.in_2d(copier); }});
    std::printf(" cuMemcpy2DAsync %4.1f  pinned_copy_2d %4.1f (%.0f%%)\n", rate(time[0]), rate(time[1]),
                100 * time[0] / time[1]);
  });
  check(pinned_free_sync(pinned));

  std::puts("The same, pageable");
  const Pageable pageable(2 * total);
  each_shape(bench, pageable.get(), 1, [&](const Rows &shape) {
    const auto time = in_turns(5, {[&] { return shape.by_driver(); }, [&] { return shape.in_2d(copier); },
                                   [&] { return shape.as_batch(copier); }});
    std::printf(" cuMemcpy2DAsync %4.1f  pinned_copy_2d %4.1f (%.2fx)  pinned_copy_batch %4.1f (%.2fx)\n",
                rate(time[0]), rate(time[1]), time[0] / time[1], rate(time[2]), time[0] / time[2]);
  });
}
