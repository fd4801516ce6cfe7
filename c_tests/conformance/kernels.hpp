// Kernels, as PTX that the driver compiles.
#pragma once

#include "transfer.hpp"

CUfunction load_kernel(const char *ptx, const char *name);

// Copies 32-bit words. Its arguments are `to`, `from` and the size in bytes.
CUfunction copy_kernel();
void launch_copy_kernel(const Transfer &transfer);

constexpr unsigned grid_size = 32, threads_per_block = 256;
