// pinned::allocator and pinned::memory_resource, in the standard containers.
#include "expect.hpp"

#include <map>

template <class T> using Vector = std::vector<T, pinned::allocator<T>>;

TEST(a_vector_grows_in_pinned_memory, ANY) {
  {
    Vector<size_t> numbers;
    for (size_t number = 0; number < 100000; number++) numbers.push_back(number);
    CHECK(numbers[99999] == 99999 && pinned::query(&numbers.back()).base == numbers.data());
    CHECK_EQ(driver_has_pinned(numbers.data()), has_cuda());
  }
  CHECK_EQ(pinned::stats().in_use_blocks, 0);
}

TEST(an_allocator_keeps_its_pool_when_rebound_and_when_the_pool_moves, ANY) {
  pinned::pool pool, other;
  const pinned::allocator<std::pair<const int, int>> allocator(pool);
  CHECK(allocator == pinned::allocator<char>(pool) && allocator == pinned::allocator<char>(allocator));
  CHECK(allocator != pinned::allocator<char>(other) && allocator != pinned::allocator<char>());
  CHECK(pinned::allocator<int>() == pinned::allocator<char>());

  other = std::move(pool);
  std::map<int, int, std::less<>, pinned::allocator<std::pair<const int, int>>> squares(allocator);
  for (int root = 0; root < 10; root++) squares[root] = root * root;
  CHECK_EQ(other.stats().in_use_blocks, 10);
  THROWS(INVALID_ARGUMENT, "pool is NULL", pinned::allocator<int>(pool).allocate(1));
  other.destroy();
  CHECK_EQ(squares.at(9), 81);
  squares.clear();
  CHECK_EQ(pinned::stats().in_use_blocks, 0);
}

TEST(a_move_or_a_swap_takes_the_pool_along_and_a_copy_does_not, ANY) {
  const pinned::pool first, second;
  const pinned::allocator<int> in_first(first), in_second(second);
  Vector<int> source(100, 7, in_first), copied(in_second), moved(in_second);
  const int *elements = source.data();
  copied = source;
  CHECK(copied.get_allocator() == in_second && second.stats().requested_bytes == 400);
  moved = std::move(source);
  CHECK(moved.data() == elements && moved.get_allocator() == in_first);
  moved.swap(copied);
  CHECK(copied.data() == elements && copied.get_allocator() == in_first && moved.get_allocator() == in_second);
}

TEST(a_vector_that_cannot_grow_throws_and_is_unchanged, ANY) {
  const pinned::pool pool(limited_to(2 * MiB));
  Vector<char> bytes(MiB, 'x', pinned::allocator<char>(pool));
  THROWS(EXHAUSTED, "max_bytes", bytes.reserve(2 * MiB));
  THROWS(TOO_LARGE, "max_bytes", bytes.reserve(3 * MiB));
  CHECK(bytes.size() == MiB && bytes.back() == 'x');
}

TEST(containers_align_an_over_aligned_type, ANY) {
  const pinned::pool pool;
  pinned::memory_resource resource(pool);
  std::vector<pinned::buffer<char>> spacers;
  for (int round = 0; round < 4; round++) {
    spacers.emplace_back(68 * KiB), spacers.emplace_back(pool, 68 * KiB);
    const Vector<Wide> plain(1), pooled(1, pinned::allocator<Wide>(pool));
    const std::pmr::vector<Wide> polymorphic(1, &resource);
    for (const Wide *wide : {plain.data(), pooled.data(), polymorphic.data()}) CHECK(is_aligned(wide, alignof(Wide)));
  }
}

TEST(the_gpu_gets_a_vector_that_was_dropped_after_a_recorded_use, CUDA) {
  check_the_gpu_gets_a_dropped_block([](const pinned::pool &pool, Lane &lane) {
    Vector<char> bytes(2 * MiB, pinned::allocator<char>(pool));
    send(lane, bytes.data());
    pinned::record_use(bytes.data(), lane);
  });
}

TEST(a_memory_resource_keeps_the_standards_promises, ANY) {
  const pinned::pool pool(limited_to(2 * MiB));
  pinned::memory_resource plain, pooled(pool);
  CHECK(plain == plain && plain != pooled && plain != *std::pmr::new_delete_resource());
  void *nothing = plain.allocate(0);
  CHECK(pinned::query(nothing).base == nothing);
  plain.deallocate(nothing, 0);
  THROWS(TOO_LARGE, "max_bytes", pooled.allocate(3 * MiB));
  {
    std::pmr::monotonic_buffer_resource arena(&pooled);
    std::pmr::vector<std::pmr::string> lines(&arena);
    lines.emplace_back(1000, 'x');
    CHECK(pinned::query(lines[0].data()).size >= 1000 && pool.stats().in_use_blocks > 0);
  }
  CHECK_EQ(pinned::stats().in_use_blocks, 0);
}
