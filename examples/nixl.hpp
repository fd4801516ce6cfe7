// The few calls of NIXL's C API that the example makes, as of NIXL 1.5. They are found at run time, so that it builds
// with no NIXL. A real program includes NIXL's own header instead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>

namespace nixl {

using Handle = void *;

constexpr int in_progress = 1, operation_read = 0;

inline void *symbol(const char *name) {
  static void *library = dlopen("libnixl_capi.so", RTLD_NOW);
  if (void *found = library ? dlsym(library, name) : nullptr) return found;
  std::fprintf(stderr, "cannot load NIXL: %s; put the folder of libnixl_capi.so on LD_LIBRARY_PATH\n", dlerror());
  std::_Exit(1);
}

// Declares nixl::name.
#define NIXL_DECLARE(name, ...)                                                                                        \
  template <class... Arguments> int name(Arguments &&...arguments) {                                                   \
    static auto call = reinterpret_cast<int (*)(__VA_ARGS__)>(::nixl::symbol("nixl_capi_" #name));                     \
    return call(arguments...);                                                                                         \
  }

NIXL_DECLARE(create_agent, const char *, Handle *)
NIXL_DECLARE(destroy_agent, Handle)
NIXL_DECLARE(create_params, Handle *)
NIXL_DECLARE(destroy_params, Handle)
NIXL_DECLARE(create_backend, Handle, const char *, Handle, Handle *)
NIXL_DECLARE(destroy_backend, Handle)
NIXL_DECLARE(create_reg_dlist, uint32_t, Handle *)
NIXL_DECLARE(reg_dlist_add_desc, Handle, uintptr_t, size_t, uint64_t, const void *, size_t)
NIXL_DECLARE(destroy_reg_dlist, Handle)
NIXL_DECLARE(register_mem, Handle, Handle, Handle)
NIXL_DECLARE(deregister_mem, Handle, Handle, Handle)
NIXL_DECLARE(get_local_md, Handle, void **, size_t *)
NIXL_DECLARE(load_remote_md, Handle, const void *, size_t, char **)
NIXL_DECLARE(invalidate_remote_md, Handle, const char *)
NIXL_DECLARE(create_xfer_dlist, uint32_t, Handle *)
NIXL_DECLARE(xfer_dlist_add_desc, Handle, uintptr_t, size_t, uint64_t)
NIXL_DECLARE(destroy_xfer_dlist, Handle)
NIXL_DECLARE(create_xfer_req, Handle, int, Handle, Handle, const char *, Handle *, Handle)
NIXL_DECLARE(post_xfer_req, Handle, Handle, Handle)
NIXL_DECLARE(get_xfer_status, Handle, Handle)
NIXL_DECLARE(release_xfer_req, Handle, Handle)
NIXL_DECLARE(destroy_xfer_req, Handle)

// Gives the status, which is 0 or in_progress, and ends the process for an error.
inline int check(int status, const char *call, const char *file, int line) {
  if (status >= 0) return status;
  std::fprintf(stderr, "%s:%d: %s failed with NIXL error %d\n", file, line, call, status);
  std::_Exit(1);
}

#define NIXL(call) ::nixl::check(::nixl::call, #call, __FILE__, __LINE__)

} // namespace nixl
