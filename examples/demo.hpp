#pragma once

#include "driver.hpp"

#include <pinned.h>

constexpr size_t KiB = 1 << 10, MiB = 1 << 20;

inline void check(pinned_status_t status) {
  if (status == PINNED_OK) return;
  std::fprintf(stderr, "%s: %s\n", pinned_status_name(status), pinned_last_error());
  std::exit(1);
}

// It needs a GPU, whose context is current.
void show_copies();
