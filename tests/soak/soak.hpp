// What the soak's threads share.
#pragma once

#include "driver.hpp"

#include <array>
#include <atomic>
#include <chrono>
#include <pinned.h>
#include <shared_mutex>
#include <string>

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t KiB = 1 << 10, MiB = 1 << 20;
constexpr size_t worker_count = 32, stream_count = 8;

[[noreturn]] inline void fail(const std::string &what) {
  std::fflush(stdout);
  std::fprintf(stderr, "FAILED: %s\n", what.c_str());
  std::_Exit(1);
}

inline void expect_ok(pinned_status_t status, const char *call) {
  if (status != PINNED_OK) fail(std::string(call) + " gave " + pinned_status_name(status) + ": " + pinned_last_error());
}

// What a thread last began, for the watchdog.
struct Pulse {
  std::atomic<const char *> doing = "starting";
  std::atomic<uint64_t> beats = 0;
  void beat(const char *what) { doing = what, beats++; }
};
inline thread_local Pulse *pulse = nullptr;

#define OK(call) (pulse->beat(#call), expect_ok(call, #call))
#define DRIVER(call) (pulse->beat(#call), CU(call))

// Where blocks come from.
struct Source {
  const char *name;
  size_t largest;
  // NULL for pinned_alloc.
  pinned_pool_t *pool = nullptr;
  std::atomic<uint64_t> served = 0, refused = 0;
};

struct Lane {
  cu::Stream stream = nullptr;
  // A capture has it alone, since no other call may name the stream meanwhile.
  std::shared_mutex turn;
};

struct Soak {
  Source sources[5] = {{"mixed pool", 2 * MiB},
                       {"slot pool", 64 * KiB},
                       {"registered pool", 512 * KiB},
                       {"spare pool", MiB},
                       {"pinned_alloc", 2 * MiB}};
  std::array<Lane, stream_count> lanes;
  pinned_copier_t *copier = nullptr;
  // A block with a recorded use, which the next thread to come by releases.
  std::atomic<void *> passed_on = nullptr;

  // Workers run until they are told that a round is over, and then rest until the next begins.
  std::atomic<int> rounds_begun = 0, rounds_over = 0;
  std::atomic<size_t> resting = 0;
  std::atomic<bool> ended = false;

  std::atomic<uint64_t> checked_bytes = 0, graphs = 0, replays = 0, layouts = 0, files = 0;
};

void work(Soak &soak, size_t index);
