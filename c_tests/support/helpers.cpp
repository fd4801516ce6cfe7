#include "test.hpp"

#include <fstream>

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

uint8_t pattern(uint64_t seed, size_t offset) {
  return uint8_t(((seed + 1) * 0x9E3779B1u >> 13) + offset + (offset >> 9));
}

template <class Function> Function *control(const char *name) { return reinterpret_cast<Function *>(cu::symbol(name)); }

} // namespace

uint32_t default_backing() {
  return !has_cuda() ? PINNED_BACKING_OS_LOCKED : machine_is("old") ? PINNED_BACKING_REGISTERED : PINNED_BACKING_MAPPED;
}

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
  CHECK_LE(info.region_base, info.base);
  CHECK_LE(static_cast<char *>(info.base) + info.size, static_cast<char *>(info.region_base) + info.region_size);
  return info;
}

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
  for (size_t i = 0; i < size; i++) static_cast<uint8_t *>(block)[i] = pattern(seed, i);
}

bool holds(const void *block, size_t size, uint64_t seed) {
  for (size_t i = 0; i < size; i++)
    if (static_cast<const uint8_t *>(block)[i] != pattern(seed, i)) return false;
  return true;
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
