#include "symbol.hpp"

#include "calls.hpp"

// The runtime knows only the symbols that nvcc's generated code has registered, with these calls of crt/host_runtime.h.
extern "C" {
void **__cudaRegisterFatBinary(void *wrapper);
void __cudaRegisterVar(void **module, char *host, char *device, const char *name, int is_extern, size_t size,
                       int is_constant, int is_global);
void __cudaRegisterFatBinaryEnd(void **module);
}

namespace {

char host_shadow;

void register_symbol() {
  alignas(8) static const char ptx[] = R"(
    .version 7.0
    .target sm_75
    .address_size 64
    .visible .global .align 512 .b8 buffer[268435456];)";
  static_assert(dedicated_size == 268435456);
  static struct {
    int magic, version;
    const void *image, *unused;
  } wrapper = {0x466243b1, 1, ptx, nullptr};
  static char name[] = "buffer";

  void **module = __cudaRegisterFatBinary(&wrapper);
  __cudaRegisterVar(module, &host_shadow, name, name, 0, dedicated_size, 0, 0);
  __cudaRegisterFatBinaryEnd(module);
}

} // namespace

const void *const device_symbol = &host_shadow;

char *device_symbol_address() {
  static void *found = nullptr;
  if (!found) {
    register_symbol();
    RUNTIME(cudaGetSymbolAddress, &found, device_symbol);
  }
  return static_cast<char *>(found);
}
