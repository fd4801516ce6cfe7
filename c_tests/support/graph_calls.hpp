// The driver's calls for graphs and callbacks, which the tests and the soak share.
#pragma once

#include "driver.hpp"

namespace cu {
CU_DECLARE(LaunchHostFunc, , Stream, void (*)(void *), void *)
CU_DECLARE(StreamQuery, , Stream)
CU_DECLARE(StreamBeginCapture, _v2, Stream, int)
CU_DECLARE(StreamEndCapture, , Stream, Handle *)
CU_DECLARE(GraphInstantiateWithFlags, , Handle *, Handle, unsigned long long)
CU_DECLARE(GraphLaunch, , Handle, Stream)
CU_DECLARE(GraphDestroy, , Handle)
CU_DECLARE(GraphExecDestroy, , Handle)
CU_DECLARE(ThreadExchangeStreamCaptureMode, , int *)
constexpr int global_mode = 0, thread_local_mode = 1, relaxed_mode = 2, not_ready = 600;
inline const Stream per_thread = reinterpret_cast<Stream>(2);
} // namespace cu
