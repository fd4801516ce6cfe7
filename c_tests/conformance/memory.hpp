// The kinds of memory that are compared with cudaHostAlloc's. Nothing is freed, since each has a process of its own.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

struct MemoryKind {
  const char *name;
  std::function<char *(size_t)> allocate;
  bool is_write_combined = false;
  bool has_quirks = false;
};

extern const std::vector<MemoryKind> memory_kinds;

struct Block {
  char *start;
  size_t size;
  // The blocks that were allocated just before and after it.
  std::vector<char *> neighbours;
};

// Where regions hold several blocks of this size, it is not the first of its region.
Block our_block(const MemoryKind &kind, size_t size);
// A block from cudaHostAlloc, with the flags that the kind stands for.
Block reference_block(const MemoryKind &kind, size_t size);
char *host_alloc(size_t size, unsigned flags = 0);
