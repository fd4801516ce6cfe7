#include "memory.hpp"

#include "calls.hpp"

#include <map>
#include <pinned.h>
#include <stdexcept>

namespace {

void require_ok(pinned_status_t status) {
  if (status != PINNED_OK) throw std::runtime_error(pinned_last_error());
}

char *by_default(size_t size) {
  void *block = nullptr;
  require_ok(pinned_alloc(size, 0, &block));
  return static_cast<char *>(block);
}

template <uint32_t backing, uint32_t flags = 0> char *with_options(size_t size) {
  auto options = PINNED_INIT(pinned_alloc_options_t);
  options.backing = backing;
  options.flags = flags;
  void *block = nullptr;
  require_ok(pinned_alloc_with(size, &options, &block));
  return static_cast<char *>(block);
}

char *acquire(pinned_pool_t *pool, size_t size) {
  void *block = nullptr;
  require_ok(pinned_pool_acquire(pool, size, &block));
  return static_cast<char *>(block);
}

char *from_device_map_pool(size_t size) {
  static pinned_pool_t *pool = nullptr;
  if (!pool) {
    auto config = PINNED_INIT(pinned_pool_config_t);
    config.flags = PINNED_DEVICE_MAP;
    require_ok(pinned_pool_create(&config, &pool));
  }
  return acquire(pool, size);
}

// Each size has a pool, whose only initial slot stays taken.
char *from_grown_slots(size_t size) {
  static std::map<size_t, pinned_pool_t *> pools;
  pinned_pool_t *&pool = pools[size];
  if (!pool) {
    auto config = PINNED_INIT(pinned_pool_config_t);
    config.block_size = size;
    config.initial_blocks = 1;
    require_ok(pinned_pool_create(&config, &pool));
    acquire(pool, size);
  }
  return acquire(pool, size);
}

bool starts_its_region(const char *block) {
  auto info = PINNED_INIT(pinned_info_t);
  require_ok(pinned_query(block, &info));
  return info.region_base == block;
}

} // namespace

// CMakeLists.txt makes a test of each line.
const std::vector<MemoryKind> memory_kinds = {
    {"pinned_alloc", by_default},
    {"a_device_map_pool", from_device_map_pool},
    {"grown_slots", from_grown_slots},
    {"registered", with_options<PINNED_BACKING_REGISTERED>},
    {"registered_and_inherited", with_options<PINNED_BACKING_REGISTERED, PINNED_INHERIT>},
    {"host_alloc", with_options<PINNED_BACKING_HOST_ALLOC>},
    {"write_combined", with_options<PINNED_BACKING_AUTO, PINNED_WRITE_COMBINED>, true},
    {"mapped", with_options<PINNED_BACKING_MAPPED>, false, true},
};

Block our_block(const MemoryKind &kind, size_t size) {
  if (size >= dedicated_size) return {kind.allocate(size), size, {}};
  char *before = kind.allocate(size), *block = kind.allocate(size);
  for (int tries = 0; tries < 32 && starts_its_region(block); tries++) {
    before = block;
    block = kind.allocate(size);
  }
  return {block, size, {before, kind.allocate(size)}};
}

Block reference_block(const MemoryKind &kind, size_t size) {
  const unsigned flags =
      cudaHostAllocPortable | cudaHostAllocMapped | (kind.is_write_combined ? cudaHostAllocWriteCombined : 0);
  if (size >= dedicated_size) return {host_alloc(size, flags), size, {}};
  char *before = host_alloc(size, flags), *block = host_alloc(size, flags);
  return {block, size, {before, host_alloc(size, flags)}};
}

char *host_alloc(size_t size, unsigned flags) {
  void *block = nullptr;
  RUNTIME(cudaHostAlloc, &block, size, flags);
  return static_cast<char *>(block);
}
