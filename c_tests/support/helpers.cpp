#include "test.hpp"

#include <filesystem>
#include <fstream>
#include <sys/mman.h>

namespace {

pinned_stats_t checked(const pinned_stats_t &stats) {
  CHECK_EQ(stats.held_bytes, stats.in_use_bytes + stats.cached_bytes + stats.pending_bytes + stats.quarantined_bytes);
  CHECK_LE(stats.requested_bytes, stats.in_use_bytes);
  CHECK_LE(stats.in_use_bytes, stats.peak_in_use_bytes);
  CHECK_LE(stats.held_bytes, stats.peak_held_bytes);
  CHECK_LE(stats.largest_free_bytes, stats.cached_bytes);
  CHECK_LE(stats.graph_bytes, stats.pending_bytes);
  return stats;
}

// The pattern does not repeat, so bytes in the wrong place show. Two seeds differ in their first byte.
// It comes in parts, since a sanitizer checks one long memcpy much faster than many short ones.
template <class Visit>
[[gnu::no_sanitize_address, gnu::no_sanitize_thread]] void each_part(size_t size, uint64_t seed, Visit visit) {
  uint64_t words[512];
  for (size_t at = 0; at < size; at += sizeof words) {
    const size_t bytes = std::min(size - at, sizeof words);
    for (size_t i = 0; i * 8 < bytes; i++) words[i] = ((at / 8 + i) * 0x100000001B3 + seed + 1) * 0x9E3779B97F4A7C15;
    visit(at, words, bytes);
  }
}

template <class Function> Function *control(const char *name) { return reinterpret_cast<Function *>(cu::symbol(name)); }

} // namespace

uint32_t default_backing() {
  return !has_cuda() ? PINNED_BACKING_OS_LOCKED : machine_is("old") ? PINNED_BACKING_REGISTERED : PINNED_BACKING_MAPPED;
}

uint32_t allocation_backing() { return has_cuda() ? PINNED_BACKING_REGISTERED : PINNED_BACKING_OS_LOCKED; }

std::vector<uint32_t> backings() {
  std::vector<uint32_t> all = {PINNED_BACKING_AUTO, PINNED_BACKING_OS_LOCKED, PINNED_BACKING_PAGEABLE};
  if (has_cuda()) all.insert(all.end(), {PINNED_BACKING_REGISTERED, PINNED_BACKING_HOST_ALLOC});
  if (default_backing() == PINNED_BACKING_MAPPED) all.push_back(PINNED_BACKING_MAPPED);
  return all;
}

void set_backing(pinned_pool_config_t &config, uint32_t backing) {
  in_case("backing " + std::to_string(backing >> 24));
  config.backing = backing;
  if (backing == PINNED_BACKING_OS_LOCKED) config.flags |= PINNED_ALLOW_PAGEABLE;
}

pinned_stats_t process_stats() {
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  OK(pinned_stats(&stats));
  return checked(stats);
}

pinned_info_t query(const void *pointer) {
  pinned_info_t info = PINNED_INIT(pinned_info_t);
  OK(pinned_query(pointer, &info));
  const char *region_end = static_cast<char *>(info.region_base) + info.region_size;
  CHECK(info.region_base <= pointer && pointer < region_end);
  if (chunk_ends(pointer).size() == 1)
    CHECK(info.region_base <= info.base && static_cast<char *>(info.base) + info.size <= region_end);
  return info;
}

std::vector<size_t> chunk_ends(const void *pointer) {
  size_t count = 0;
  OK(pinned_chunks(pointer, nullptr, 0, &count));
  std::vector<size_t> ends(count);
  OK(pinned_chunks(pointer, ends.data(), ends.size(), &count));
  CHECK_EQ(count, ends.size());
  return ends;
}

pinned_status_t try_allocate(size_t size, const Configure<pinned_alloc_options_t> &configure, void **block) {
  pinned_alloc_options_t options = PINNED_INIT(pinned_alloc_options_t);
  configure(options);
  void *got = &options;
  const pinned_status_t status = pinned_alloc_with(size, &options, &got);
  CHECK(status == PINNED_OK || got == nullptr);
  if (block)
    *block = got;
  else
    OK(pinned_free(got));
  return status;
}

char *allocate_with(size_t size, const Configure<pinned_alloc_options_t> &configure) {
  void *block = nullptr;
  OK(try_allocate(size, configure, &block));
  return static_cast<char *>(block);
}

pinned_status_t try_create(const Configure<pinned_pool_config_t> &configure) {
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  configure(config);
  auto *pool = reinterpret_cast<pinned_pool_t *>(&config);
  const pinned_status_t status = pinned_pool_create(&config, &pool);
  CHECK_EQ(pool != nullptr, status == PINNED_OK);
  OK(pinned_pool_destroy(pool));
  return status;
}

pinned_status_t try_register(void *memory, size_t size, const Configure<pinned_register_options_t> &configure) {
  pinned_register_options_t options = PINNED_INIT(pinned_register_options_t);
  configure(options);
  return pinned_register_with(memory, size, &options);
}

char *map_untouched(size_t size) {
  void *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(memory != MAP_FAILED);
  madvise(memory, size, MADV_HUGEPAGE);
  return static_cast<char *>(memory);
}

void check_nothing_is_held() {
  const pinned_stats_t stats = process_stats();
  CHECK_EQ(stats.held_bytes + stats.registered_bytes, 0);
  if (is_simulated()) CHECK_EQ(sim::count("pinned_bytes"), 0);
}

size_t entries_of(const char *folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }

Pool::Pool(const std::function<void(pinned_pool_config_t &)> &configure) {
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  configure(config);
  OK(pinned_pool_create(&config, &pool_));
}

Pool::~Pool() { OK(pinned_pool_destroy(pool_)); }

char *Pool::acquire(size_t size) const {
  void *block = nullptr;
  OK(pinned_pool_acquire(pool_, size, &block));
  return static_cast<char *>(block);
}

void Pool::release(void *block) const { OK(pinned_pool_release(pool_, block)); }

size_t Pool::trim(size_t keep) const {
  size_t released = 0;
  OK(pinned_pool_trim(pool_, keep, &released));
  return released;
}

pinned_stats_t Pool::stats() const {
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  OK(pinned_pool_stats(pool_, &stats));
  if (stats.limit_bytes) CHECK_LE(stats.peak_held_bytes, stats.limit_bytes);
  return checked(stats);
}

char *allocate(size_t size, uint32_t flags) {
  void *block = nullptr;
  OK(pinned_alloc(size, flags, &block));
  return static_cast<char *>(block);
}

void fill(void *block, size_t size, uint64_t seed) {
  each_part(size, seed, [&](size_t at, const void *part, size_t bytes) {
    std::memcpy(static_cast<char *>(block) + at, part, bytes);
  });
}

bool holds(const void *block, size_t size, uint64_t seed) {
  bool same = true;
  each_part(size, seed, [&](size_t at, const void *part, size_t bytes) {
    same &= std::memcmp(static_cast<const char *>(block) + at, part, bytes) == 0;
  });
  return same;
}

void round_trip(void *block, size_t size) {
  fill(block, size, size);
  if (has_cuda()) {
    CHECK(cu::use_gpu());
    cu::DevicePointer device = 0;
    CU(MemAlloc(&device, size));
    CU(MemcpyHtoDAsync(device, block, size, nullptr));
    CU(StreamSynchronize(nullptr));
    std::memset(block, 0, size);
    CU(MemcpyDtoHAsync(block, device, size, nullptr));
    CU(StreamSynchronize(nullptr));
    CU(MemFree(device));
  }
  CHECK(holds(block, size, size));
}

bool driver_has_pinned(const void *pointer) {
  unsigned flags = 0;
  return cu::use_gpu() && cu::MemHostGetFlags(&flags, pointer) == 0;
}

void on_threads(int count, const std::function<void(int)> &body) {
  std::vector<std::thread> threads;
  for (int i = 0; i < count; i++) threads.emplace_back(body, i);
  for (auto &thread : threads) thread.join();
}

size_t process_bytes(const char *field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);)
    if (line.rfind(std::string(field) + ":", 0) == 0) return std::stoull(line.substr(std::strlen(field) + 1)) * KiB;
  skip("this kernel does not report the process's memory");
}

size_t mapping_count() {
  std::ifstream maps("/proc/self/maps");
  return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
}

void sim::fail(const char *prefix, int code, uint64_t count, uint64_t skip) {
  control<void(const char *, uint64_t, uint64_t, int)>("sim_fail")(prefix, skip, count, code);
}
uint64_t sim::heal() { return control<uint64_t()>("sim_heal")(); }
uint64_t sim::count(const char *what) { return control<uint64_t(const char *)>("sim_count")(what); }
void sim::fault_gpu() { control<void()>("sim_fault_gpu")(); }
