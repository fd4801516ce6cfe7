// Both files of the mixed program instantiate these, so the linker could give one of them the other's code.
#pragma once

#include <memory>
#include <pinned.hpp>
#include <vector>

constexpr size_t too_much = size_t(1) << 50;

static void (*const calls_that_ask_too_much[])() = {
    [] { pinned::pool().reserve(too_much); },
    [] { std::make_unique<pinned::buffer<char>>(too_much); },
    [] { std::vector<char, pinned::allocator<char>>().reserve(too_much); },
    [] { (void)pinned::memory_resource().allocate(too_much); },
};
