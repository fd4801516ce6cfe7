// The three kinds of copy: pageable memory, a file, and scattered blocks.
#include "demo.hpp"

#include <chrono>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

void show_copies() {
  constexpr size_t size = 256 * MiB, block = 32 * KiB, blocks = size / block;
  pinned_copier_t *copier = nullptr;
  pinned_device_buffer_t gpu = PINNED_INIT(pinned_device_buffer_t);
  cu::Stream stream = nullptr;
  check(pinned_copier_create(nullptr, &copier));
  check(pinned_device_alloc(0, size, &gpu));
  CU(StreamCreate(&stream, cu::non_blocking));

  // Each kind gets new numbers, and has to bring them to the GPU in order.
  std::vector<uint64_t> numbers(size / sizeof(uint64_t)), arrived(numbers.size());
  auto renumber = [&] { std::iota(numbers.begin(), numbers.end(), numbers.back() + 1); };
  auto show = [&](const char *kind, const std::function<pinned_status_t()> &copy) {
    const auto start = std::chrono::steady_clock::now();
    check(copy());
    CU(StreamSynchronize(stream));
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    check(pinned_device_read(copier, arrived.data(), gpu.ptr, 0, size, stream));
    std::printf("  %-32s %5.1f GB/s, %s\n", kind, size / time.count() / 1e9,
                arrived == numbers ? "every byte right" : "WRONG");
    if (arrived != numbers) std::exit(1);
  };
  std::puts("A copier uploads 256 MiB from:");

  renumber();
  show("pageable memory", [&] { return pinned_upload(copier, gpu.ptr, numbers.data(), size, stream); });

  renumber();
  FILE *file = std::tmpfile();
  if (!file || std::fwrite(numbers.data(), size, 1, file) != 1 || std::fflush(file))
    std::perror("a temporary file"), std::exit(1);
  show("a file", [&] { return pinned_upload_file(copier, gpu.ptr, fileno(file), 0, size, stream); });
  std::fclose(file);

  renumber();
  pinned_alloc_options_t options = PINNED_INIT(pinned_alloc_options_t);
  options.block_size = block;
  void *cache = nullptr;
  check(pinned_alloc_with(size, &options, &cache));
  std::vector<pinned_copy_t> copies;
  for (size_t i = 0; i < blocks; i++) {
    char *scattered = static_cast<char *>(cache) + i * 1237 % blocks * block;
    std::memcpy(scattered, &numbers[i * block / sizeof(uint64_t)], block);
    copies.push_back({static_cast<char *>(gpu.ptr) + i * block, scattered, block});
  }
  show("8,192 scattered blocks of 32 KiB", [&] { return pinned_copy_batch(copier, copies.data(), blocks, stream); });

  check(pinned_free(cache));
  check(pinned_device_free(gpu.ptr));
  check(pinned_copier_destroy(copier));
  CU(StreamDestroy(stream));
}
