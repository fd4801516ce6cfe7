// What a serving loop sees: the blocks of a step, the acquires of many threads, and a pool that grows meanwhile.
#include "serving.hpp"
#include "peers.hpp"
#include "rows.hpp"
#include "torch_peer.hpp"
#include "workloads.hpp"

namespace {

void print_serving(const char *name, const std::vector<double> &it) {
  std::printf("  %-19s acquire %.2f / %.1f / %.0f us  release %.1f us  %.1f s  %.0f wrong words  peak held %.0f, %.0f  "
              "resident %.0f, %.0f MiB\n",
              name, it[median_us], it[p99_us], it[worst_us], it[release_us], it[total_s], it[wrong_words],
              it[held_early], it[held_late], it[rss_early], it[rss_late]);
}

void serve_from_a_pool(const char *name, size_t max_bytes, size_t spare_bytes) {
  PinnedPool pool([&](auto &it) { it.max_bytes = max_bytes, it.spare_bytes = spare_bytes; });
  print_serving(name, serve(pool, serving_blocks));
  const pinned_stats_t stats = pool.stats();
  std::printf("  %-19s %.0f waited, %.0f grew the pool, %.1f s in the driver\n", "", double(stats.waits),
              double(stats.misses), double(stats.driver_ns) / 1e9);
}

// Takes 4 GiB in blocks of 64 KiB at 1 GiB/s, and keeps them.
void print_acquires_while_growing(const char *name, uint32_t flags, size_t spare_bytes) {
  constexpr size_t size = 64 * KiB, count = 4 * GiB / size;
  PinnedPool pool([&](auto &it) { it.flags = flags, it.initial_bytes = it.spare_bytes = spare_bytes; });
  std::vector<void *> blocks(count);
  std::vector<double> latencies(count);
  const auto start = std::chrono::steady_clock::now();
  for (size_t i = 0; i < count; i++) {
    while (std::chrono::steady_clock::now() < start + std::chrono::duration<double>(double(i * size) / GiB)) continue;
    latencies[i] = 1e6 * seconds([&] { blocks[i] = pool.get(size); });
  }
  std::printf("  %-34s %.2f / %.1f / %.0f / %.0f us  %.0f grew the pool\n", name, quantile(latencies, 0.5),
              quantile(latencies, 0.99), quantile(latencies, 0.999), quantile(latencies, 1),
              double(pool.stats().misses));
  for (void *block : blocks) pool.put(block);
}

struct ReserveTimes {
  double first_slot_ms, all_ms;
};

// One thread reserves `bytes` more than the initial slots, which are all in use. The other then asks for a slot.
ReserveTimes reserve_beside_an_acquire(size_t bytes, size_t initial_slots) {
  constexpr size_t slot = 2 * MiB;
  PinnedPool pool([&](auto &it) { it.block_size = slot, it.initial_blocks = initial_slots; });
  std::vector<void *> blocks(initial_slots);
  for (void *&block : blocks) block = pool.get(slot);
  ReserveTimes times{};
  on_threads(2, [&](int thread, auto start) {
    start();
    if (thread == 0) {
      times.all_ms = 1e3 * seconds([&] { pool.reserve(bytes + initial_slots * slot); });
      return;
    }
    times.first_slot_ms = 1e3 * seconds([&] {
                            // The reserve has begun by then, so the acquire does not grow the pool itself.
                            std::this_thread::sleep_for(std::chrono::milliseconds(2));
                            blocks.push_back(pool.get(slot));
                          });
  });
  for (void *block : blocks) pool.put(block);
  return times;
}

} // namespace

void unbound_threads() {
  const double pool = unbound_pair<PinnedPool>(), alloc = unbound_pair<PinnedAlloc>();
  const double torch = best_of_torch("unbound", 1)[0];
  std::printf("Acquire and release of 4 KiB on a stream, 8 threads that are not bound to CPUs, ns\n"
              "  pool %.0f  pinned_alloc %.0f  PyTorch %.0f (%.1fx)\n",
              pool, alloc, torch, torch / std::max(pool, alloc));
}

void blocks_of_a_step() {
  const std::vector<double> torch = best_of_torch("step", 2);
  std::puts("16 blocks that are released together on a stream, ns for each");
  for (int i : {0, 1}) {
    const double pool = step_block<PinnedPool>(i ? 8 : 1), spare = step_block<SparePool>(i ? 8 : 1);
    std::printf("  %-9s pool %.0f (%.1fx)  with spare_bytes %.0f (%.1fx)  PyTorch %.0f\n", i ? "8 threads" : "1 thread",
                pool, torch[i] / pool, spare, torch[i] / spare, torch[i]);
  }
}

void serving() {
  std::puts("Serving a million blocks: median / 99th percentile / worst; memory after a fifth, and near the end");
  serve_from_a_pool("pool, 256 MiB spare", 0, 256 * MiB);
  serve_from_a_pool("pool, no cap", 0, 0);
  serve_from_a_pool("pool, 1 GiB cap", GiB, 0);
  print_serving("PyTorch, no cap", measure_torch("serving", serving_figures));
  print_serving("  with its thread", measure_torch("serving", serving_figures, background_threads));
}

void growing_with_a_spare() {
  std::puts("Acquires of 64 KiB while a pool grows to 4 GiB at 1 GiB/s: median / 99th / 99.9th percentile / worst");
  print_acquires_while_growing("mapped, 256 MiB spare", 0, 256 * MiB);
  print_acquires_while_growing("PINNED_DEVICE_MAP, 256 MiB spare", PINNED_DEVICE_MAP, 256 * MiB);
  print_acquires_while_growing("mapped, no spare", 0, 0);
}

void reserving_beside_acquires() {
  constexpr size_t bytes = 32 * GiB;
  touch_memory_once(bytes + GiB);
  HostAlloc driver;
  void *block = nullptr;
  const double driver_ms = 1e3 * seconds([&] { block = driver.get(bytes); });
  driver.put(block);
  std::printf("A fixed-slot pool is reserved to 32 GiB more on another thread, ms; cuMemHostAlloc %.0f\n", driver_ms);
  for (size_t initial_slots : {0, 64}) {
    std::vector<double> first_slot;
    const double all = median_of(3, [&] {
      const ReserveTimes times = reserve_beside_an_acquire(bytes, initial_slots);
      return first_slot.push_back(times.first_slot_ms), times.all_ms;
    });
    std::printf("  %-18s first new slot %.1f  all %.0f (%.1fx)\n",
                initial_slots ? "with slots in use" : "an empty pool", quantile(first_slot, 0.5), all, driver_ms / all);
  }
}
