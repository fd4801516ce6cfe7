// How the memory that other code sees grows: pinned_alloc, and the pool behind the adapters.
#include "peers.hpp"
#include "rows.hpp"
#include "torch_peer.hpp"
#include "workloads.hpp"

namespace cu {
CU_DECLARE(MemHostGetDevicePointer, _v2, DevicePointer *, void *, unsigned)
}

namespace {

// MiB held at the end, after blocks of 1 to 255 MiB were taken and released one at a time.
template <class Allocator> double held_after_rising_sizes() {
  Allocator allocator;
  for (size_t mib = 1; mib <= 255; mib++) allocator.put(allocator.get(mib * MiB));
  return double(allocator.peak_held()) / MiB;
}

// Another thread's worst launch in milliseconds, while 2 GiB is taken in blocks of up to 32 MiB.
template <class Allocator> double worst_launch_while_growing() {
  const cu::WaitKernel kernel;
  volatile uint32_t *flag = nullptr;
  CU(MemHostAlloc((void **)&flag, sizeof *flag, 0));
  *flag = 1;
  const Stream stream;
  kernel.launch(flag, stream), stream.wait();
  return median_of(5, [&] {
    Allocator allocator;
    std::vector<void *> blocks;
    std::atomic<bool> done = false;
    double worst = 0;
    on_threads(2, [&](int thread, auto start) {
      start();
      if (thread == 1) {
        while (!done) worst = std::max(worst, seconds([&] { kernel.launch(flag, stream), stream.wait(); }));
        return;
      }
      std::mt19937_64 random(1);
      for (size_t taken = 0, size; taken < 2 * GiB; taken += size)
        blocks.push_back(allocator.get(size = 1 + random() % (32 * MiB)));
      done = true;
    });
    for (void *block : blocks) allocator.put(block);
    return worst * 1e3;
  });
}

// Of 1,000 addresses inside blocks of 256 B to 8 MiB, how many the driver gives another device address for.
template <class Allocator> int wrong_device_pointers() {
  Allocator allocator;
  std::mt19937_64 random(1);
  std::vector<void *> blocks(1000);
  int wrong = 0;
  for (void *&block : blocks) {
    const size_t size = size_t{256} << random() % 16;
    char *inside = static_cast<char *>(block = allocator.get(size)) + random() % size;
    cu::DevicePointer found = 0;
    wrong += cu::MemHostGetDevicePointer(&found, inside, 0) != 0 || found != cu::DevicePointer(inside);
  }
  for (void *block : blocks) allocator.put(block);
  return wrong;
}

} // namespace

void pinning_a_model() {
  touch_memory_once(16 * GiB);
  const auto direct = model_pinning_times<ColdPinnedAlloc>();
  const auto adapter = measure_torch("adapter-model", 2), torch = measure_torch("model", 2, registering_torch);
  std::puts("Pinning 8 GiB, ms");
  for (int i : {0, 1})
    std::printf("  %-11s PyTorch, registering %.0f  pinned_alloc %.0f (%.2fx)  PyTorch with the adapter %.0f (%.2fx)\n",
                i ? "weights" : "one tensor", torch[i], direct[i], torch[i] / direct[i], adapter[i],
                torch[i] / adapter[i]);
}

void growth() {
  std::printf("Held after sizes rise from 1 to 255 MiB\n  pinned_alloc %.0f MiB",
              held_after_rising_sizes<ColdPinnedAlloc>());
  std::printf("  device-map pool %.0f MiB", held_after_rising_sizes<DeviceMapPool>());
  std::printf("  mapped pool %.0f MiB\n", held_after_rising_sizes<PinnedPool>());
  std::printf("Another thread's worst launch while 2 GiB is taken in blocks of up to 32 MiB, ms\n  pinned_alloc %.2f",
              worst_launch_while_growing<ColdPinnedAlloc>());
  std::printf("  device-map pool %.2f", worst_launch_while_growing<DeviceMapPool>());
  std::printf("  mapped pool %.2f\n", worst_launch_while_growing<PinnedPool>());
}

void device_pointers() {
  std::printf("Wrong device pointers among 1,000\n  pinned_alloc %d", wrong_device_pointers<ColdPinnedAlloc>());
  std::printf("  device-map pool %d", wrong_device_pointers<DeviceMapPool>());
  std::printf("  mapped pool %d\n", wrong_device_pointers<PinnedPool>());
}
