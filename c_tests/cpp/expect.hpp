// What the tests of the C++ layer share.
#pragma once

#include "support/copier.hpp"

#include <pinned.hpp>

inline void expect_error(const pinned::error &got, pinned_status_t wanted, const char *words, const char *file,
                         int line) {
  if (got.status() != wanted || !std::strstr(got.what(), words))
    fail(file, line, std::string("got ") + pinned_status_name(got.status()) + " (" + got.what() + ")");
}

// `outcome` holds PINNED_ERR_<status>, and its message contains `words`.
#define HOLDS(outcome, status, words) expect_error(outcome, PINNED_ERR_##status, words, __FILE__, __LINE__)

// The expression throws such an error.
#define THROWS(status, words, ...)                                                                                     \
  try {                                                                                                                \
    (void)(__VA_ARGS__);                                                                                               \
    fail(__FILE__, __LINE__, #__VA_ARGS__ " did not throw");                                                           \
  } catch (const pinned::error &thrown) {                                                                              \
    HOLDS(thrown, status, words);                                                                                      \
  }

struct alignas(1 << 16) Wide {
  char first;
};

inline bool is_aligned(const void *pointer, size_t alignment) { return uintptr_t(pointer) % alignment == 0; }

inline pinned_pool_config_t limited_to(size_t max_bytes) {
  pinned_pool_config_t config{};
  config.max_bytes = max_bytes;
  return config;
}

// Runs `upload_and_drop` on a pool with room for one block, which it fills with seed 1 and sends down a held-up lane.
// The block must stay out of reach until the GPU has those bytes.
inline void check_the_gpu_gets_a_dropped_block(void (*upload_and_drop)(const pinned::pool &, Lane &)) {
  CHECK(cu::use_gpu());
  Lane lane(2 * MiB);
  const pinned::pool pool(limited_to(2 * MiB));
  pool.reserve(2 * MiB);
  lane.hold_up();
  upload_and_drop(pool, lane);
  CHECK(lane.is_busy());
  CHECK_EQ(pool.stats().pending_bytes, 2 * MiB);
  void *next = nullptr;
  REFUSED(pinned_pool_acquire(pool.get(), 2 * MiB, &next), EXHAUSTED, "waiting on the GPU");

  const ResumeSoon resume(lane);
  OK(acquire_within(pool.get(), 2 * MiB, PINNED_WAIT_FOREVER, &next));
  fill(next, 2 * MiB, 2);
  CHECK(lane.received(2 * MiB, 1));
  OK(pinned_free(next));
}

inline void send(const Lane &lane, void *block) { fill(block, 2 * MiB, 1), lane.upload(block, 2 * MiB); }
