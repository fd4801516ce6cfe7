// Makes a call on cudaHostAlloc's memory and on ours, from the same bytes, and compares all that follows.
#pragma once

#include "calls.hpp"
#include "memory.hpp"

#include <map>

// The part of a block that a call is given.
struct Span {
  const char *name;
  size_t block_size, offset, size;
};

inline const Span spans[] = {
    {"256 B", small_size, 0, small_size},
    {"128 B inside 256 B", small_size, 64, 128},
    {"6 MiB", large_size, 0, large_size},
    {"2 MiB inside 6 MiB", large_size, 3 * MiB + 512, 2 * MiB},
    {"256 MiB", dedicated_size, 0, dedicated_size},
    {"64 KiB inside 256 MiB", dedicated_size, 201 * MiB + 4 * KiB, 64 * KiB},
};

enum class Verdict {
  same,
  // The call is optional, and cudaHostAlloc's memory refuses it. Ours may do anything that leaves its neighbours alone.
  unsupported,
  different,
  // The call failed or did nothing on cudaHostAlloc's memory, so it shows nothing about ours.
  invalid,
};

struct Finding {
  Verdict verdict;
  std::string detail;
};

class Comparison {
public:
  explicit Comparison(const MemoryKind &kind);
  // Throws a Refusal if the context has faulted.
  Finding compare(const Call &call, const Span &span);

private:
  struct Outcome {
    Refusal refusal = {"", 0};
    std::string answers;
    bool neighbours_are_intact = true;
  };

  // The bytes of the block, the GPU's buffer and the other host buffer, each in pinned memory.
  struct Contents {
    char *block = host_alloc(large_size), *device = host_alloc(large_size), *other = host_alloc(large_size);
    // Names the first buffer that differs within `size` bytes, or returns NULL.
    const char *difference(const Contents &contents, size_t size) const;
  };

  Outcome make(const Call &call, const Span &span, const Block &block, Contents &after);

  char *device_;
  bool is_write_combined_;
  char *other_ = host_alloc(dedicated_size);
  void *bounce_ = nullptr;
  cudaStream_t stream_ = nullptr;
  // By size.
  std::map<size_t, Block> references_, ours_;
  Contents initial_, expected_, found_;
};
