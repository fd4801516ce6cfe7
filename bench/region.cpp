// A host KV cache of 40 GiB in blocks of 5 MiB.
#include "checked.hpp"
#include "rows.hpp"

namespace {

constexpr size_t size = 40 * GiB, block = 5 * MiB;

void *allocate(size_t bytes, size_t block_size = block, uint32_t flags = 0) {
  pinned_alloc_options_t options = PINNED_INIT(pinned_alloc_options_t);
  options.block_size = block_size, options.flags = flags;
  void *region = nullptr;
  check(pinned_alloc_with(bytes, &options, &region));
  return region;
}

double ms_a_gibibyte(size_t bytes, size_t block_size = block, uint32_t flags = 0) {
  void *region = nullptr;
  const double time = seconds([&] { region = allocate(bytes, block_size, flags); });
  check(pinned_free(region));
  return time * 1e3 * GiB / bytes;
}

double worst_launch_during(const std::function<void()> &work) {
  static const cu::WaitKernel kernel;
  auto *flag = static_cast<uint32_t *>(HostAlloc().get(sizeof(uint32_t)));
  *flag = 1;
  const Stream stream;
  kernel.launch(flag, stream), stream.wait();
  std::atomic<bool> done = false;
  double worst = 0;
  on_threads(2, [&](int thread, auto start) {
    start();
    if (thread == 0) work(), done = true;
    while (!done) worst = std::max(worst, seconds([&] { kernel.launch(flag, stream), stream.wait(); }));
  });
  HostAlloc().put(flag);
  return worst * 1e3;
}

void fixed_slots() {
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  config.block_size = block, config.initial_blocks = config.max_blocks = size / block;
  pinned_pool_t *pool = nullptr;
  const double creation = seconds([&] { check(pinned_pool_create(&config, &pool)); });
  pinned_stats_t before = PINNED_INIT(pinned_stats_t), after = before;
  check(pinned_pool_stats(pool, &before));
  std::vector<void *> blocks(size / block);
  for (void *&slot : blocks) check(pinned_pool_acquire(pool, block, &slot));
  std::atomic<size_t> next = 0;
  on_threads(16, [&](int, auto) {
    const Stream stream;
    cu::DevicePointer device = 0;
    CU(MemAlloc(&device, block));
    for (size_t i; (i = next++) < blocks.size();) {
      fill(blocks[i], block, i * block);
      CU(MemcpyHtoDAsync(device, blocks[i], block, stream)), stream.wait();
      poison(blocks[i], block);
      CU(MemcpyDtoHAsync(blocks[i], device, block, stream)), stream.wait();
      expect(blocks[i], block, i * block);
    }
    CU(MemFree(device));
  });
  for (void *slot : blocks) check(pinned_pool_release(pool, slot));
  check(pinned_pool_stats(pool, &after));
  check(pinned_pool_destroy(pool));
  std::printf(
      "  fixed-slot pool: made in %.1f ms a GiB; %zu blocks copied both ways and checked; since then %.0f growths, "
      "%.0f ns in the driver\n",
      creation * 1e3 * GiB / size, blocks.size(), double(after.misses), double(after.driver_ns - before.driver_ns));
}

} // namespace

void large_region() {
  std::puts("40 GiB of 5 MiB blocks");
  // A virtual machine's host may supply a page only when the guest first touches it.
  const double first = ms_a_gibibyte(size);
  const auto ours = in_turns(3, {[] { return ms_a_gibibyte(size); }, [] { return ms_a_gibibyte(4 * GiB); }}, false);
  void *region = nullptr;
  const double driver = seconds([&] { region = HostAlloc().get(size); }) * 1e3 * GiB / size;
  HostAlloc().put(region);
  std::printf("  ms a GiB: %.1f, and %.1f the first time; at 4 GiB %.1f (%.2fx); cuMemHostAlloc %.0f (%.1fx)\n",
              ours[0], first, ours[1], ours[0] / ours[1], driver, driver / ours[0]);
  std::printf("  ms a GiB: shareable %.1f; in one registration %.1f\n", ms_a_gibibyte(size, block, PINNED_SHAREABLE),
              ms_a_gibibyte(size, 0));

  const double before = resident_mib();
  const double worst = worst_launch_during([&] { region = allocate(size); }), during = resident_mib();
  const double freeing = seconds([&] { check(pinned_free(region)); });
  std::printf("  another thread's worst launch %.1f ms\n  resident %+.3f%% of the request, and %+.1f MiB after a free "
              "of %.2f s\n",
              worst, 100 * ((during - before) * MiB / size - 1), resident_mib() - before, freeing);
  fixed_slots();
}
