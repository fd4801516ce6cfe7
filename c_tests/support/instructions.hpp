// Measures the work of a call in instructions, which unlike its time is the same on a busy machine.
#pragma once

#include <cstdint>
#include <functional>

// The instructions that this thread executes outside the kernel for `work`, or `limit` if there are more. `work` must
// not start a thread. The test is skipped where the processor cannot be single-stepped.
uint64_t count_instructions(const std::function<void()> &work, uint64_t limit = 400000);
