// The soak: soak SECONDS [gpu|sim|old]. While the workers run, this thread trims and checks the statistics. After each
// of three rounds it lets everything come back, and reads what the process is left with.
#include "soak.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <malloc.h>
#include <random>
#include <thread>
#include <unistd.h>
#include <vector>

#define REQUIRE(condition, stats) ((condition) ? void() : fail("not " #condition ", with " + describe(stats)))

namespace {

// The pools' own limits and the staging come to 30 MiB, and pinned_alloc competes with them for the whole.
constexpr size_t cap = 36 * MiB, staging = 8 * MiB;
constexpr auto patience = 60s;

Soak soak;
// The last is this thread's.
std::array<Pulse, worker_count + 1> pulses;

std::string describe(const pinned_stats_t &it) {
  using std::to_string;
  return "held " + to_string(it.held_bytes) + ", in use " + to_string(it.in_use_bytes) + ", cached " +
         to_string(it.cached_bytes) + ", pending " + to_string(it.pending_bytes) + ", in graphs " +
         to_string(it.graph_bytes) + ", quarantined " + to_string(it.quarantined_bytes) + ", peak " +
         to_string(it.peak_held_bytes) + ", limit " + to_string(it.limit_bytes);
}

// Those of the process, for NULL.
pinned_stats_t checked_stats(const pinned_pool_t *pool) {
  pinned_stats_t it = PINNED_INIT(pinned_stats_t);
  pool ? OK(pinned_pool_stats(pool, &it)) : OK(pinned_stats(&it));
  REQUIRE(it.held_bytes == it.in_use_bytes + it.cached_bytes + it.pending_bytes + it.quarantined_bytes, it);
  REQUIRE(it.quarantined_bytes == 0 && it.pageable_bytes == 0, it);
  REQUIRE(it.requested_bytes <= it.in_use_bytes && it.graph_bytes <= it.pending_bytes, it);
  REQUIRE(it.held_bytes <= it.peak_held_bytes, it);
  REQUIRE(it.peak_held_bytes <= (it.limit_bytes ? it.limit_bytes : cap), it);
  return it;
}

pinned_copier_stats_t copier_stats() {
  pinned_copier_stats_t it = PINNED_INIT(pinned_copier_stats_t);
  OK(pinned_copier_stats(soak.copier, &it));
  if (it.staging_quarantined_bytes > 0 || it.peak_staging_bytes > it.staging_bytes)
    fail("the copier's staging is in quarantine, or has passed its limit");
  return it;
}

// It counts its own ticks, so that a process that was stopped for a while is not taken for hung.
void watch() {
  std::array<uint64_t, pulses.size()> beats{};
  std::array<std::chrono::milliseconds, pulses.size()> still{};
  while (!soak.ended) {
    std::this_thread::sleep_for(100ms);
    for (size_t i = 0; i < pulses.size(); i++) {
      const uint64_t now = pulses[i].beats;
      still[i] = now == beats[i] ? still[i] + 100ms : 0ms, beats[i] = now;
    }
    if (*std::max_element(still.begin(), still.end()) < patience) continue;
    for (size_t i = 0; i < pulses.size(); i++)
      std::fprintf(stderr, "thread %zu, %d s since: %s\n", i, int(still[i] / 1s), pulses[i].doing.load());
    fail("a thread hangs");
  }
}

void set_up() {
  OK(pinned_set_limit(cap));
  for (Lane &lane : soak.lanes) DRIVER(StreamCreate(&lane.stream, cu::non_blocking));
  pinned_pool_config_t mixed = PINNED_INIT(pinned_pool_config_t), slots = mixed, registered = mixed, spare = mixed;
  mixed.max_bytes = 8 * MiB, mixed.keep_bytes = 4 * MiB;
  slots.block_size = soak.sources[1].largest, slots.initial_blocks = 16, slots.max_blocks = 32;
  registered.max_bytes = 4 * MiB, registered.backing = PINNED_BACKING_REGISTERED;
  spare.max_bytes = 8 * MiB, spare.spare_bytes = spare.keep_bytes = 2 * MiB;
  Source *source = soak.sources;
  for (pinned_pool_config_t config : {mixed, slots, registered, spare}) {
    config.name = source->name;
    OK(pinned_pool_create(&config, &source++->pool));
  }
  pinned_copier_config_t config = PINNED_INIT(pinned_copier_config_t);
  config.staging_bytes = staging, config.threads = 4;
  OK(pinned_copier_create(&config, &soak.copier));
}

void wait_for_workers() {
  for (; soak.resting < worker_count; std::this_thread::sleep_for(5ms)) pulse->beat("waiting for the workers");
  soak.resting = 0;
}

// Gives the bytes that went.
size_t trim_something(std::mt19937 &random) {
  pinned_pool_t *pool = soak.sources[random() % std::size(soak.sources)].pool;
  const size_t keep = random() % 3 * 2 * MiB;
  size_t released = 0;
  if (pool && random() % 16 == 0)
    OK(pinned_pool_invalidate(pool));
  else
    pool ? OK(pinned_pool_trim(pool, keep, &released)) : OK(pinned_trim(keep, &released));
  return released;
}

// With the workers at rest, everything has to come back, and the counts have to be exact.
void settle() {
  OK(pinned_free(soak.passed_on.exchange(nullptr)));
  // The driver tells that a graph is gone when it likes.
  for (const auto end = Clock::now() + patience;; std::this_thread::sleep_for(10ms)) {
    for (Lane &lane : soak.lanes) DRIVER(StreamSynchronize(lane.stream));
    const pinned_stats_t stats = checked_stats(nullptr);
    if (stats.pending_bytes + copier_stats().staging_in_use_bytes == 0) break;
    if (Clock::now() > end) fail("blocks or staging did not come back, with " + describe(stats));
  }
  OK(pinned_trim(0, nullptr));
  for (const Source &source : soak.sources) {
    const pinned_stats_t it = checked_stats(source.pool);
    if (source.pool)
      REQUIRE(it.held_bytes == 0 && it.hits + it.misses == source.served && it.failures == source.refused, it);
    else
      REQUIRE(it.in_use_bytes == staging, it);
  }
}

size_t entries_of(const char *folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }

size_t resident_kib() {
  malloc_trim(0);
  size_t total = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> total >> resident;
  return resident * sysconf(_SC_PAGESIZE) / KiB;
}

size_t mapping_count() {
  std::ifstream maps("/proc/self/maps");
  return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
}

// A driver takes more memory and threads now and then, but a leak goes on. So a figure fails only if it grows by more
// than its slack in both of the later rounds.
struct Figure {
  const char *name;
  size_t (*read)();
  size_t slack;
  // In a short run, the driver and malloc never finish warming up.
  bool needs_time;
  std::vector<size_t> readings = {};

  bool grows() const { return readings[1] > readings[0] + slack && readings[2] > readings[1] + slack; }
};

Figure figures[] = {
    {"held KiB", [] { return size_t(checked_stats(nullptr).held_bytes / KiB); }, 0, false},
    {"resident KiB", resident_kib, 8 * KiB, true},
    {"mappings", mapping_count, 32, true},
    {"descriptors", [] { return entries_of("/proc/self/fd"); }, 2, false},
    {"threads", [] { return entries_of("/proc/self/task"); }, 2, true},
};

// Gives the bytes that were trimmed.
size_t run_round(int round, std::chrono::duration<double> length) {
  std::mt19937 random(round);
  size_t trimmed = 0;
  const uint64_t checked = soak.checked_bytes;
  soak.rounds_begun = round;
  for (const auto end = Clock::now() + length; Clock::now() < end || soak.checked_bytes == checked;) {
    std::this_thread::sleep_for(20ms);
    for (const Source &source : soak.sources) checked_stats(source.pool);
    copier_stats();
    if (random() % 4 == 0) trimmed += trim_something(random);
  }
  soak.rounds_over = round;
  wait_for_workers();
  settle();
  for (Figure &figure : figures) figure.readings.push_back(figure.read());
  return trimmed;
}

void summarize(size_t trimmed) {
  const pinned_copier_stats_t copier = copier_stats();
  for (const Source &source : soak.sources)
    std::printf("%-16s %10zu blocks, %zu refused at a limit\n", source.name, size_t(source.served),
                size_t(source.refused));
  std::printf(
      "checked %zu MiB; %zu graphs, %zu replays; %zu layouts; %zu files; trimmed %zu MiB; peak %zu of %zu MiB\n",
      size_t(soak.checked_bytes / MiB), size_t(soak.graphs), size_t(soak.replays), size_t(soak.layouts),
      size_t(soak.files), trimmed / MiB, size_t(checked_stats(nullptr).peak_held_bytes / MiB), cap / MiB);
  std::printf("copier MiB: %zu direct, %zu batched, %zu gathered, %zu staged, %zu pageable\n",
              size_t(copier.direct_bytes / MiB), size_t(copier.batched_bytes / MiB),
              size_t(copier.gathered_bytes / MiB), size_t(copier.staged_bytes / MiB),
              size_t(copier.pageable_bytes / MiB));
  std::printf("%-16s %10s %10s %10s\n", "after round", "1", "2", "3");
  for (const Figure &it : figures)
    std::printf("%-16s %10zu %10zu %10zu\n", it.name, it.readings[0], it.readings[1], it.readings[2]);
}

void tear_down() {
  OK(pinned_copier_destroy(soak.copier));
  for (const Source &source : soak.sources) OK(pinned_pool_destroy(source.pool));
  OK(pinned_trim(0, nullptr));
  const pinned_stats_t last = checked_stats(nullptr);
  REQUIRE(last.held_bytes == 0, last);
}

} // namespace

int main(int count, char **arguments) {
  const std::chrono::duration<double> length(count == 2 || count == 3 ? std::atof(arguments[1]) : 0);
  if (!(length > 0s)) return std::fprintf(stderr, "usage: %s SECONDS [gpu|sim|old]\n", arguments[0]), 2;
  const std::string machine = count == 3 ? arguments[2] : "";
  const bool found = cu::use_gpu(), simulated = cu::symbol("sim_count");
  if ((machine == "sim" || machine == "old") && !(found && simulated)) fail("the simulated driver was not loaded");
  if (!found || (machine == "gpu" && simulated)) return std::fprintf(stderr, "skipped: there is no GPU\n"), 77;
  char gpu[128] = "";
  CU(DeviceGetName(gpu, int(sizeof gpu), 0));
  std::printf("Soaking %s for %g s with %zu threads and %zu streams\n", gpu, length.count(), worker_count,
              stream_count);
  std::fflush(stdout);

  pulse = &pulses.back();
  std::vector<std::thread> threads;
  threads.emplace_back(watch);
  set_up();
  for (size_t i = 0; i < worker_count; i++) threads.emplace_back([i] { pulse = &pulses[i], work(soak, i); });
  wait_for_workers();
  size_t trimmed = 0;
  for (int round = 1; round <= 3; round++) trimmed += run_round(round, length / 3);
  summarize(trimmed);

  const bool is_long = length >= 60s;
  for (const Figure &figure : figures)
    if (figure.grows() && (is_long || !figure.needs_time)) fail(std::string("this keeps growing: ") + figure.name);
  const bool all_served = std::all_of(soak.sources, std::end(soak.sources), [](auto &it) { return it.served > 0; });
  const bool all_ran = soak.replays > 0 && soak.layouts > 0 && soak.files > 0 && trimmed > 0;
  if (is_long && !(all_served && all_ran)) fail("a source, or the graphs, layouts, files or trims, never ran");
  tear_down();
  soak.ended = true;
  for (std::thread &thread : threads) thread.join();
  std::puts("Passed");
}
