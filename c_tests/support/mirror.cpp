#include "mirror.hpp"

char *new_memory(Memory kind, size_t size) {
  if (kind == Memory::managed) return managed_memory(size);
  if (kind == Memory::pinned) return allocate(size);
  if (kind == Memory::gpu) {
    cu::DevicePointer buffer = 0;
    CU(MemAlloc(&buffer, size));
    return reinterpret_cast<char *>(buffer);
  }
  char *memory = map_untouched(size);
  if (kind == Memory::mixed) {
    const size_t eighth = size / 8;
    OK(pinned_register(memory + eighth + 1, eighth, 0)), OK(pinned_register(memory + 2 * eighth + 1, eighth, 0));
    CU(MemHostRegister(memory + 5 * eighth + 5, 2 * eighth, 1));
  }
  return memory;
}

Mirror::Mirror(const Lane &lane, Memory kind, size_t size)
    : Mirror(lane, new_memory(kind, size), size, kind == Memory::gpu, 100 + int(kind)) {}

Mirror::Mirror(const Lane &lane, char *memory, size_t size, bool is_on_gpu, uint64_t seed)
    : base(memory), expected(size), lane_(lane), is_on_gpu_(is_on_gpu) {
  refill(seed);
}

void Mirror::refill(uint64_t seed) {
  fill(expected.data(), expected.size(), seed);
  if (!is_on_gpu_) return void(std::memcpy(base, expected.data(), expected.size()));
  CU(MemcpyHtoDAsync(cu::DevicePointer(base), expected.data(), expected.size(), lane_.stream));
  CU(StreamSynchronize(lane_.stream));
}

bool Mirror::is_true() const {
  if (is_on_gpu_) return read_gpu(lane_, base, expected.size()) == expected;
  CU(StreamSynchronize(lane_.stream));
  return is_true_already();
}

bool Mirror::is_true_already() const { return std::memcmp(base, expected.data(), expected.size()) == 0; }

void Model::add(bool up, size_t host_offset, size_t gpu_offset, size_t size) {
  Mirror &to = up ? gpu : host, &from = up ? host : gpu;
  const size_t to_offset = up ? gpu_offset : host_offset, from_offset = up ? host_offset : gpu_offset;
  copies.push_back({to.base + to_offset, from.base + from_offset, size});
  std::memcpy(&to.expected[to_offset], &from.expected[from_offset], size);
  bytes += size;
}

void Model::scatter(size_t count, size_t size) {
  for (size_t i = 0; i < count; i++) add(true, 2 * i * size, 2 * (count - 1 - i) * size, size);
}

void with_each_copier(const std::function<void(const Copier &)> &body) {
  const Configure<pinned_copier_config_t> settings[] = {
      [](auto &it) { it.staging_bytes = 16 * MiB; }, [](auto &it) { it.staging_bytes = MiB, it.threads = 1; },
      [](auto &it) { it.staging_bytes = 2 * MiB + 5, it.flags = PINNED_NO_KERNEL | PINNED_STREAMING_STORES; }};
  for (const auto &configure : settings) {
    const Copier copier(configure);
    body(copier);
    CHECK_EQ(copier.stats().staging_in_use_bytes, 0);
  }
  const Copier copier([](auto &it) { it.staging_bytes = MiB; });
  Lane hog;
  take_all_staging(copier, hog);
  body(copier);
  CHECK(hog.is_busy());
  hog.finish();
  CHECK_EQ(copier.stats().staging_in_use_bytes, 0);
}

size_t random_size(std::mt19937 &random, size_t largest) {
  const size_t bits = 64 - __builtin_clzl(largest), shift = random() % bits;
  return 1 + random() % (largest >> shift);
}
