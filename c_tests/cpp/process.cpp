// What the C++ layer tells apart, logs, and does to the whole process.
#include "expect.hpp"

TEST(neither_a_block_nor_a_registration_is_adopted_as_the_other, ANY) {
  pinned::buffer<char> block(MiB);
  char *memory = map_untouched(MiB);
  const pinned::registration range(memory, MiB);
  CHECK_EQ(pinned::query(&block[1]).kind, PINNED_KIND_BLOCK);
  CHECK_EQ(pinned::query(memory + 1).kind, PINNED_KIND_REGISTRATION);
  THROWS(INVALID_ARGUMENT, "is in a block", pinned::registration::adopt(block.data()));
  THROWS(INVALID_ARGUMENT, "is in a registration", pinned::buffer<char>::adopt(memory, MiB));
  CHECK(pinned::stats().in_use_blocks == 1 && pinned::stats().registered_bytes == MiB);
}

TEST(a_destructor_that_cannot_unregister_tells_the_log, SIMS) {
  std::string warnings;
  pinned::registration range(map_untouched(MiB), MiB);
  const auto hear = [](uint32_t level, const char *line, void *heard) {
    if (level == PINNED_LOG_WARNING) *static_cast<std::string *>(heard) += line;
  };
  OK(pinned_set_log_callback(hear, &warnings));
  sim::fail("cuMemHostUnregister", cu::unknown);
  range = {};
  sim::heal();
  OK(pinned_set_log_callback(nullptr, nullptr));
  CHECK(warnings.find("stays registered") != std::string::npos);
}

constexpr uint64_t in_microseconds(pinned::time_limit limit) { return limit.microseconds(); }
static_assert(in_microseconds(1ns) == 1 && in_microseconds(2000ns) == 2 && in_microseconds(1.5s) == 1'500'000);
static_assert(in_microseconds(0s) == 0 && in_microseconds(std::chrono::hours::min()) == 0);
static_assert(in_microseconds(std::chrono::nanoseconds::max()) == PINNED_WAIT_FOREVER);
static_assert(in_microseconds(pinned::wait_forever) == PINNED_WAIT_FOREVER);

TEST(a_wait_takes_any_duration_and_the_longest_does_not_overflow, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane(2 * MiB);
  pinned::buffer<char> bytes(2 * MiB);
  lane.hold_up();
  send(lane, bytes.data());
  bytes.record_use(lane);
  CHECK(!bytes.wait(1ns) && !pinned::wait(bytes.data(), 0.001s));
  const ResumeSoon resume(lane);
  CHECK(bytes.wait(std::chrono::seconds::max()) && resume.happened());
}

TEST(the_process_is_limited_and_invalidated, ANY) {
  pinned::set_limit(4 * MiB);
  THROWS(OUT_OF_MEMORY, "pinned_set_limit", pinned::buffer<char>(6 * MiB));
  pinned::set_limit(0);
  pinned::buffer<char>(6 * MiB).free();
  pinned::invalidate();
  check_nothing_is_held();
}

TEST(device_buffers_are_limited_counted_and_trimmed, CUDA) {
  pinned::device_set_limits(0, 4 * MiB, 0);
  {
    const pinned::device_buffer<char> all(0, 4 * MiB);
    THROWS(EXHAUSTED, "", pinned::device_buffer<char>(0, MiB));
  }
  CHECK_EQ(pinned::device_stats(0).cached_bytes, 4 * MiB);
  CHECK(pinned::device_trim(0, 4 * MiB) == 0 && pinned::device_trim(0) == 4 * MiB);
  THROWS(INVALID_ARGUMENT, "", pinned::device_stats(-1));
}
