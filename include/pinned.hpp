// pinned for C++17: a thin layer on pinned.h, which is the reference for every call, option and status.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
// NAMES      A method does what the C call of its name does, and WAITS for the GPU only if that does.
//
// OWNERS     buffer, device_buffer, registration, pool, copier and layout are move-only, and empty once moved from.
//            `adopt` takes ownership of what a C call returned, and `detach` releases that ownership.
//
// OPTIONS    They are the C structs. Initialise each with {} or PINNED_INIT.
//
// ERRORS     A call that can fail throws, unless its last argument points to a pinned::error. It then stores the
//            outcome there, and returns an empty result if it failed. With neither that argument nor exceptions, it
//            prints the message and aborts.
//
// DESTROYING A destructor, or an assignment to an owner, makes the call that its class names and ignores the status.
//            Make that call yourself to see it.
//
// PRIVATE    Names in `detail`, and macros that start with PINNED_DETAIL_, may change in any release.
//
// THREADS    As in C. Const methods may race with each other, but not with one that changes the same object.
#ifndef PINNED_HPP
#define PINNED_HPP

#include "pinned/allocator.hpp"
#include "pinned/buffer.hpp"
#include "pinned/copier.hpp"
#include "pinned/device_buffer.hpp"
#include "pinned/error.hpp"
#include "pinned/layout.hpp"
#include "pinned/pool.hpp"
#include "pinned/process.hpp"
#include "pinned/registration.hpp"
#include "pinned/slice.hpp"
#include "pinned/time_limit.hpp"

#endif
