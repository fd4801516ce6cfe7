// Where mapped memory may differ from cudaHostAlloc's. pinned.h states each of these, and no test requires one.
#pragma once

#include <fnmatch.h>
#include <string>
#include <vector>

struct Quirk {
  const char *name;
  // Shell patterns for the names of the calls that it excuses.
  std::vector<const char *> calls;
};

inline const Quirk mapped_quirks[] = {
    {"the device pointer", {"*HostGetDevicePointer"}},
    {"memsets", {"*[Mm]emset*"}},
    {"moving a graph's copy node", {"*GraphExec* of a copy node*, moved * cudaHostAlloc's memory"}},
    {"ranges and pointer attributes",
     {"cuMemGetAddressRange", "cuPointerSetAttribute", "cuPointerGetAttribute* of CONTEXT",
      "cuPointerGetAttribute* of BUFFER_ID", "cuPointerGetAttribute* of MAPPING_BASE_ADDR",
      "cuPointerGetAttribute* of MEMORY_BLOCK_ID"}},
};

inline const Quirk *quirk_of(const std::string &call) {
  for (const Quirk &quirk : mapped_quirks)
    for (const char *pattern : quirk.calls)
      if (fnmatch(pattern, call.c_str(), 0) == 0) return &quirk;
  return nullptr;
}
