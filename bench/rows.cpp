#include "rows.hpp"
#include "peers.hpp"
#include "torch_peer.hpp"
#include "workloads.hpp"

namespace {

constexpr size_t pair_sizes = std::size(warm_sizes) + 1;

// Starts line `i` of a table of warm_pairs().
void start_pair_line(const char *title, size_t i) {
  if (i % pair_sizes == 0) std::printf("%s, %s, ns\n", title, i == 0 ? "1 thread" : "8 threads");
  std::printf("  %-7s", size_name(i % pair_sizes < std::size(warm_sizes) ? warm_sizes[i % pair_sizes] : 0).c_str());
}

void warm() {
  const auto pool = warm_pairs<PinnedPool>(), alloc = warm_pairs<PinnedAlloc>(), driver = warm_pairs<DriverPool>();
  const auto torch = measure_torch("warm", pool.size());
  auto slower = [&](size_t i) { return std::max(pool[i], alloc[i]); };
  for (size_t i = 0; i < pool.size(); i++) {
    start_pair_line("Warm acquire and release", i);
    std::printf(" pool %5.1f  pinned_alloc %5.1f (%.2f of 1 thread)  PyTorch %6.0f (%5.1fx)  driver's pool %6.0f\n",
                pool[i], alloc[i], slower(i) / slower(i % pair_sizes), torch[i], torch[i] / slower(i), driver[i]);
  }
}

void large() {
  const auto torch = measure_torch("large", 4);
  std::puts("Warm acquire and release of large blocks, ns");
  for (int i = 0; i < 4; i++) {
    const size_t size = i < 2 ? 4 * MiB : 16 * MiB;
    const double pool = warm_pair<PinnedPool>(size, i % 2 ? 8 : 1);
    std::printf("  %-7s %-9s pool %5.0f  PyTorch %5.0f (%.1fx)\n", size_name(size).c_str(),
                i % 2 ? "8 threads" : "1 thread", pool, torch[i], torch[i] / pool);
  }
}

void on_streams() {
  const auto pool = warm_pairs<PinnedPool, true>(), alloc = warm_pairs<PinnedAlloc, true>(),
             driver = warm_pairs<DriverPool, true>();
  const auto best = best_of_torch("stream", pool.size());
  for (size_t i = 0; i < pool.size(); i++) {
    const double torch = best[i];
    start_pair_line("Acquire and release on a stream", i);
    const double slower = std::max(pool[i], alloc[i]);
    std::printf(" pool %5.0f  pinned_alloc %5.0f  PyTorch %6.0f (%4.1fx)  driver's pool %6.0f (%4.1fx)\n", pool[i],
                alloc[i], torch, torch / slower, driver[i], driver[i] / slower);
  }
}

void cross_thread() {
  const std::vector<double> torch = measure_torch("handoff", std::size(warm_sizes));
  std::puts("One thread acquires and another releases, ns");
  for (size_t i = 0; i < torch.size(); i++) {
    const double pool = handoff<PinnedPool>(warm_sizes[i]);
    std::printf("  %-7s pool %5.1f  PyTorch %5.0f (%4.1fx)\n", size_name(warm_sizes[i]).c_str(), pool, torch[i],
                torch[i] / pool);
  }
}

void cold() {
  touch_memory_once(12 * GiB);
  const double driver = cold_allocation<HostAlloc>(), ours = cold_allocation<PinnedAlloc>();
  const double torch = measure_torch("cold", 1, registering_torch)[0];
  std::printf("Cold 4 GiB, ms\n  pinned_alloc %.0f  cuMemHostAlloc %.0f (%.1fx)  PyTorch, registering %.0f (%.2fx)\n",
              ours, driver, driver / ours, torch, torch / ours);
}

// Asks for nothing, which shows what a launch costs at worst on this machine anyway.
struct Idle : RawBlocks {
  Block get(size_t) { return std::this_thread::sleep_for(std::chrono::milliseconds(80)), nullptr; }
  void put(Block) {}
  void trim() {}
};

void stall() {
  const double idle = worst_launch<Idle>(), pool = worst_launch<PinnedPool>(), driver = worst_launch<HostAlloc>();
  std::printf("Another thread's worst launch while 2 GiB comes and goes beside a long kernel, ms\n"
              "  pool %.2f  cuMemHostAlloc %.0f  PyTorch %.0f  nothing %.2f\n",
              pool, driver, measure_torch("stall", 1)[0], idle);
}

template <class Allocator> void churn_of(const char *name) {
  std::vector<double> ratios;
  for (unsigned seed = 1; seed <= 20; seed++) ratios.push_back(churn_ratio<Allocator>(seed));
  std::printf("  %-15s seeds 1 to 20: median %.3f  worst %.3f  seed 1 %.3f\n", name, quantile(ratios, 0.5),
              quantile(ratios, 1), ratios[0]);
}

void churn() {
  std::puts("Peak held over peak asked");
  churn_of<PinnedPool>("mapped pool");
  churn_of<DeviceMapPool>("device-map pool");
  churn_of<ColdPinnedAlloc>("pinned_alloc");
  const double driver = churn_ratio<DriverPool>(1);
  std::printf("  seed 1: PyTorch %.3f  driver's pool %.3f\n", measure_torch("churn", 1)[0], driver);
}

void copies() {
  constexpr size_t size = 256 * MiB;
  PinnedPool pool;
  const std::vector<void *> blocks = {HostAlloc().get(size), pool.get(size), PinnedAlloc().get(size)};
  const auto speeds = copy_speeds(blocks, size);
  const char *names[] = {"cuMemHostAlloc", "pool", "pinned_alloc"};
  std::puts("Copies of 256 MiB up and down, GB/s");
  for (size_t i = 0; i < blocks.size(); i++) {
    std::printf("  %-14s %.1f %.1f (%.1f%% %.1f%%)\n", names[i], speeds[i][0], speeds[i][1],
                100 * speeds[i][0] / speeds[0][0], 100 * speeds[i][1] / speeds[0][1]);
    i == 0 ? HostAlloc().put(blocks[i]) : PinnedAlloc().put(blocks[i]);
  }
}

void crowd() {
  const auto few = crowded_call<PinnedPool>(100000), many = crowded_call<PinnedPool>(1000000);
  std::puts("A call among 100,000 and among 1,000,000 live blocks, ns");
  for (int i : {0, 1})
    std::printf("  %-22s %5.1f %5.1f (%.2fx)\n", i ? "replacing at random" : "filling, then draining", few[i], many[i],
                many[i] / few[i]);
}

} // namespace

const std::vector<std::pair<const char *, void (*)()>> rows = {
    {"region", large_region},
    {"warm", warm},
    {"large", large},
    {"handoff", cross_thread},
    {"cold", cold},
    {"model", pinning_a_model},
    {"growth", growth},
    {"pointers", device_pointers},
    {"stall", stall},
    {"churn", churn},
    {"copy", copies},
    {"crowd", crowd},
    {"stream", on_streams},
    {"unbound", unbound_threads},
    {"step", blocks_of_a_step},
    {"busy", busy_streams},
    {"serving", serving},
    {"spare", growing_with_a_spare},
    {"reserve", reserving_beside_acquires},
    {"pageable", pageable_gibibyte},
    {"sizes", every_size},
    {"strided", strided_rows},
    {"burst", copies_in_a_burst},
    {"loaded", on_busy_cpus},
    {"shared", shared_copier},
    {"file", cached_file},
    {"checkpoint", cached_checkpoint},
    {"disk", uncached_checkpoint},
    {"save", saved_checkpoint},
    {"scatter", scattered_blocks},
    {"blocks", blocks_by_number},
    {"matmul", beside_a_product},
};
