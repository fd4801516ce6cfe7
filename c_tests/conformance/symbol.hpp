// A __device__ variable of dedicated_size bytes. It is the GPU's end of every call, so symbol calls need no set-up.
#pragma once

// What the runtime's symbol calls take.
extern const void *const device_symbol;

char *device_symbol_address();
