// Part of pinned/torch.hpp: refuses an old PyTorch, and says which hooks its host allocator has.
// The macros here are not part of the API.
// SPDX-License-Identifier: MIT OR Apache-2.0
#pragma once

#if __has_include(<torch/headeronly/version.h>)
#include <torch/headeronly/version.h>
#define PINNED_TORCH_VERSION (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR)
#else
#define PINNED_TORCH_VERSION 0
#endif

#if PINNED_TORCH_VERSION < 211
#error "pinned/torch.hpp needs the headers of PyTorch 2.11 or later. With an older one, use `pinnedctl run` instead"
#endif

// A build from between two releases may not have the hooks that its version suggests. Define these as 0 or 1 for it.
#ifndef PINNED_TORCH_HAS_HISTORY
#define PINNED_TORCH_HAS_HISTORY (PINNED_TORCH_VERSION >= 214)
#endif
#ifndef PINNED_TORCH_HAS_HOST_POOLS
#define PINNED_TORCH_HAS_HOST_POOLS (PINNED_TORCH_VERSION >= 216)
#endif
