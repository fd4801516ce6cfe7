// Pageable memory in batches and in copies of modest size, which go through staging together.
#include "support/mirror.hpp"

#include <numeric>
#include <sys/mman.h>
#include <unistd.h>

namespace {

constexpr size_t size = 6 * MiB;

// Adds runs of evenly spaced entries, as a program lists the rows of a matrix, and single entries between them.
void add_random_entries(Model &model, std::mt19937 &random) {
  for (size_t host = 0, gpu = 0;;) {
    const size_t bytes = random_size(random, 512 * KiB), host_gap = random() % 2 * (random() % 300);
    const size_t gpu_gap = random() % 2 * (random() % 300);
    const bool up = random() % 2;
    for (size_t rows = random_size(random, std::min<size_t>(200, 512 * KiB / bytes)); rows > 0; rows--) {
      if (std::max(host, gpu) + bytes > model.host.expected.size()) return;
      model.add(up, host, gpu, bytes);
      host += bytes + host_gap, gpu += bytes + gpu_gap;
    }
  }
}

} // namespace

TEST(a_random_batch_of_pageable_rows_arrives_and_touches_nothing_else, CUDA) {
  CHECK(cu::use_gpu());
  const Lane lane(size);
  char *hosts[] = {new_memory(Memory::pageable, size), new_memory(Memory::mixed, size)};
  std::mt19937 random(17);
  with_each_copier([&](const Copier &copier) {
    for (char *host : hosts)
      for (bool is_shuffled : {false, true}) {
        Model model(lane, host, size);
        add_random_entries(model, random);
        if (is_shuffled) std::shuffle(model.copies.begin(), model.copies.end(), random);
        const uint64_t before = copier.bytes_copied();
        OK(model.run(copier));
        CHECK(model.is_true());
        CHECK_EQ(copier.bytes_copied() - before, model.bytes);
      }
  });
}

TEST(many_small_pageable_entries_take_few_driver_calls, CUDA) {
  const Copier copier;
  const Lane lane(size);
  char *host = map_untouched(size);
  std::mt19937 random(18);
  for (size_t bytes : {size_t{512}, 8 * KiB})
    for (const std::string places : {"contiguous", "evenly spaced", "shuffled"})
      for (bool up : {true, false}) {
        in_case(places + (up ? " uploads of " : " downloads of ") + std::to_string(bytes) + " bytes");
        std::vector<size_t> slots(4 * MiB / bytes);
        std::iota(slots.begin(), slots.end(), 0);
        if (places == "shuffled") std::shuffle(slots.begin(), slots.end(), random);
        Model model(lane, host, size);
        for (size_t i = 0; i < slots.size(); i++)
          model.add(up, i * (bytes + 100), slots[i] * (places == "contiguous" ? bytes : bytes + 24), bytes);
        const uint64_t staged = copier.stats().staged_bytes, calls = copy_calls();
        OK(model.run(copier));
        CHECK_LE(copy_calls() - calls, 32);
        CHECK(model.is_true() && copier.stats().staged_bytes - staged == model.bytes);
      }
}

TEST(evenly_spaced_pageable_entries_take_few_driver_calls_without_the_kernel, SIMS) {
  const Copier copier([](auto &it) { it.flags = PINNED_NO_KERNEL; });
  const Lane lane(size);
  for (bool up : {true, false}) {
    Model model(lane, map_untouched(size), size);
    for (size_t i = 0; i < 2000; i++) model.add(up, i * 3000, i * 2500, 2000);
    const uint64_t calls = copy_calls();
    OK(model.run(copier));
    CHECK_LE(copy_calls() - calls, 32);
    CHECK(model.is_true());
  }
}

TEST(only_a_few_small_pageable_bytes_are_left_to_the_driver, SIMS) {
  const Copier copier;
  const Lane lane(2 * MiB);
  char *host = map_untouched(2 * MiB);
  auto is_staged = [&](bool up, size_t count, size_t bytes) {
    Model model(lane, host, 2 * MiB);
    for (size_t i = 0; i < count; i++) model.add(up, i * (bytes + 1), i * (bytes + 2), bytes);
    const uint64_t before = copier.stats().staged_bytes;
    OK(count > 1 ? model.run(copier)
       : up      ? pinned_upload(copier, on_gpu(lane), host, bytes, lane)
                 : pinned_download(copier, host, on_gpu(lane), bytes, lane));
    const uint64_t staged = copier.stats().staged_bytes - before;
    CHECK(model.is_true() && (staged == 0 || staged == model.bytes));
    return staged > 0;
  };
  CHECK(!is_staged(true, 1, 256 * KiB) && !is_staged(false, 1, 16 * KiB));
  for (auto [up, most] : {std::pair{true, MiB}, {false, 16 * KiB}}) {
    CHECK(is_staged(up, 1, most + 1) && is_staged(up, 2, most / 2 + 1));
    CHECK(!is_staged(up, 2, 100) && is_staged(up, 4, 100));
  }
}

TEST(a_middling_upload_is_staged_only_right_after_another_copy, CUDA) {
  const Copier copier;
  const Lane lane;
  const Bytes source = pattern_of(512 * KiB, 1);
  auto upload = [&] { OK(pinned_upload(copier, on_gpu(lane), source.data(), source.size(), lane)); };
  upload();
  CHECK_EQ(copier.stats().pageable_bytes, source.size());
  CHECK(eventually([&] { return upload(), upload(), copier.stats().staged_bytes > 0; }));
  CHECK(lane.received(source.size(), 1));
}

TEST(a_pageable_batch_is_consumed_and_filled_before_the_call_returns, CUDA) {
  const Copier copier;
  Lane lane;
  char *source = map_untouched(MiB), *back = map_untouched(MiB);
  fill(source, MiB, 1);
  std::vector<pinned_copy_t> uploads, downloads;
  for (size_t end = MiB; end > 0; end -= KiB) {
    uploads.push_back({on_gpu(lane) + MiB - end, source + end - KiB, KiB});
    downloads.push_back({back + end - KiB, on_gpu(lane) + MiB - end, KiB});
  }
  lane.hold_up();
  OK(pinned_copy_batch(copier, uploads.data(), uploads.size(), lane));
  std::memset(source, 0, MiB);
  const ResumeSoon resume(lane);
  OK(pinned_copy_batch(copier, downloads.data(), downloads.size(), lane));
  CHECK(resume.happened() && holds(back, MiB, 1));
}

TEST(a_pinned_row_among_pageable_rows_is_read_in_the_streams_order, CUDA) {
  const Copier copier;
  Lane lane(2 * MiB);
  const size_t width = 4 * KiB, pitch = 2 * width, height = 200;
  const Mirror later(lane, Memory::gpu, width);
  for (bool is_ours : {true, false})
    for (bool is_batch : {true, false}) {
      in_case(std::string(is_ours ? "our" : "the program's") + " registrations, in " + (is_batch ? "a batch" : "2D"));
      Model model(lane, map_untouched(2 * MiB), 2 * MiB);
      const size_t pinned_rows[] = {1, 77, 130, height - 1};
      for (size_t row : pinned_rows) {
        char *start = model.host.base + row * pitch;
        is_ours ? OK(pinned_register(start, width, 0)) : CU(MemHostRegister(start, width, 1));
      }
      lane.hold_up();
      for (size_t row : pinned_rows) {
        CU(MemcpyDtoHAsync(model.host.base + row * pitch, cu::DevicePointer(later.base), width, lane.stream));
        std::memcpy(&model.host.expected[row * pitch], later.expected.data(), width);
      }
      for (size_t row = 0; row < height; row++) model.add(true, row * pitch, row * width, width);
      const ResumeSoon resume(lane);
      OK(is_batch ? model.run(copier)
                  : pinned_copy_2d(copier, on_gpu(lane), width, model.host.base, pitch, width, height, lane));
      CHECK(model.is_true());
    }
}

TEST(unmapped_host_memory_is_refused_at_every_size, CUDA) {
  const Copier copier;
  const Lane lane;
  Model model(lane, map_untouched(MiB), MiB);
  model.scatter(50, KiB);
  char *gpu = on_gpu(lane), *hole = map_untouched(3 * MiB) + MiB;
  // A larger hole might be filled by a mapping that the library or the driver makes meanwhile.
  munmap(hole, getpagesize());
  for (size_t bytes : {size_t{1}, size_t{100}, 20 * KiB, 300 * KiB})
    for (char *host : {hole, hole + 1 - bytes, hole - bytes / 2}) {
      in_case(std::to_string(bytes) + " bytes, from " + std::to_string(hole - host) + " before the hole");
      REFUSED(pinned_upload(copier, gpu, host, bytes, lane), INVALID_ARGUMENT, "not mapped");
      REFUSED(pinned_download(copier, host, gpu, bytes, lane), INVALID_ARGUMENT, "not mapped");
      for (pinned_copy_t bad : {pinned_copy_t{gpu + MiB / 2, host, bytes}, {host, gpu + MiB / 2, bytes}}) {
        REFUSED(pinned_copy_batch(copier, &bad, 1, lane), INVALID_ARGUMENT, "not mapped");
        model.copies[33] = bad;
        REFUSED(model.run(copier), INVALID_ARGUMENT, "copies[33]");
      }
    }
  CHECK(copier.bytes_copied() == 0 && lane.received(MiB, 2));
}

TEST(an_unmapped_entry_among_evenly_spaced_ones_is_named, CUDA) {
  const Copier copier;
  const Lane lane(4 * MiB);
  Model model(lane, map_untouched(4 * MiB), 4 * MiB);
  for (size_t i = 0; i < 64; i++) model.add(true, i * 64 * KiB, i * KiB, 100);
  munmap(model.host.base + 41 * 64 * KiB, getpagesize());
  REFUSED(model.run(copier), INVALID_ARGUMENT, "copies[41]");
  CHECK(copier.bytes_copied() == 0 && lane.received(4 * MiB, 2));
}

TEST(a_pageable_row_whose_end_is_pinned_is_read_in_the_streams_order, CUDA) {
  const Copier copier;
  Lane lane;
  const Lane other;
  const size_t width = 8 * KiB, offset = width + 4 * KiB;
  char *host = map_untouched(MiB);
  write_gpu(other, pattern_of(width, 1));
  CU(MemHostRegister(host + offset, width, 1));
  lane.hold_up();
  CU(MemcpyDtoHAsync(host + offset, other.buffer, width, lane.stream));
  std::vector<pinned_copy_t> copies;
  for (size_t at = 0; at < 8 * width; at += width) copies.push_back({on_gpu(lane) + at, host + at, width});
  const ResumeSoon resume(lane);
  OK(pinned_copy_batch(copier, copies.data(), copies.size(), lane));
  CHECK(read_gpu(lane, on_gpu(lane) + offset, width) == pattern_of(width, 1));
}
