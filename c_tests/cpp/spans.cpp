// What C++20 adds.
#include "expect.hpp"

#include <ranges>
#include <span>

static_assert(std::ranges::contiguous_range<pinned::buffer<int>> && std::ranges::contiguous_range<pinned::slice<int>>);
static_assert(!std::is_convertible_v<const pinned::buffer<int> &, std::span<int>>);
static_assert(!std::is_convertible_v<pinned::slice<const int> &, std::span<int>>);
static_assert(!std::is_convertible_v<pinned::device_buffer<int> &, std::span<int>>, "the CPU cannot read it");

TEST(buffers_and_slices_convert_to_spans, ANY) {
  pinned::buffer<int> numbers(10);
  const std::span<int> all = numbers;
  std::ranges::fill(all, 7);
  CHECK(numbers[9] == 7 && std::as_bytes(std::span(std::as_const(numbers))).size() == 40);
  const auto part = pinned::slice(std::move(numbers)).subslice(2, 3);
  const std::span<const int> some = part;
  CHECK(some.data() == &all[2] && some.size() == 3 && std::span(numbers).empty());
}

TEST(a_copier_takes_spans, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  const pinned::copier copier;
  pinned::device_buffer<int> device(0, 2);
  int numbers[] = {1, 2, 3, 4};
  copier.write(device, 0, std::span<const int>(numbers).last(2), lane);
  copier.read(std::span(numbers).first(2), device, 0, lane);
  CHECK(numbers[0] == 3 && numbers[1] == 4);
}
