// A pretended machine and cgroup, and requests that meet their limits.
#pragma once

#include "gpu.hpp"

#include <filesystem>
#include <unistd.h>

// What the library leaves free.
constexpr size_t margin = 16 * MiB;

inline std::string kb(const std::string &name, size_t bytes) {
  return name + ": " + std::to_string(bytes / KiB) + " kB\n";
}

inline void pretend_machine(size_t available) {
  os::pretend_file("/proc/meminfo", kb("MemTotal", 64 * GiB) + kb("MemAvailable", available));
}

// A v2 cgroup on a roomy machine. Its folder is real and empty, so that processes can lock it.
class Cgroup {
public:
  explicit Cgroup(size_t limit, std::function<size_t()> usage = [] { return 0; }) {
    CHECK(mkdtemp(folder.data()));
    pretend_machine(32 * GiB);
    os::pretend_file("/proc/self/mountinfo", "1 0 0:1 / " + folder + " rw - cgroup2 cgroup2 rw\n");
    os::pretend_file("/proc/self/cgroup", "0::/\n");
    set("memory.max", std::to_string(limit));
    os::pretend_changing_file(folder + "/memory.current", [=] { return std::to_string(usage()); });
  }
  // This fails if the library has left a file there.
  ~Cgroup() { CHECK(rmdir(folder.c_str()) == 0); }
  void set(const char *name, const std::string &contents) const { os::pretend_file(folder + "/" + name, contents); }

  std::string folder = std::filesystem::temp_directory_path() / "cgroup-XXXXXX";
};

inline size_t room() {
  const pinned_stats_t stats = process_stats();
  return stats.limit_bytes - stats.held_bytes - stats.registered_bytes;
}

// It is pageable, so that it is touched as registered memory is and needs no driver.
inline pinned_status_t try_touch(size_t size) {
  return try_allocate(size, [](auto &it) { it.backing = PINNED_BACKING_PAGEABLE, it.block_size = MiB; });
}

inline void of_mapped_memory(pinned_pool_config_t &config) { config.backing = PINNED_BACKING_MAPPED; }
