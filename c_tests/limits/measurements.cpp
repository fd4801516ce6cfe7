// With plenty of free memory, a large request rarely measures the headroom.
#include "support/headroom.hpp"

#include <sys/mman.h>

namespace {

// Returns how often a request for `size` bytes measures a machine that has `free` bytes.
int measurements_for(size_t size, size_t free) {
  static std::atomic<int> count;
  os::pretend_file("/proc/self/mountinfo", "");
  os::pretend_changing_file("/proc/meminfo",
                            [=] { return count++, kb("MemTotal", 2 * free) + kb("MemAvailable", free); });
  // The library faults shareable memory in with madvise, so this hook keeps it from allocating any.
  os::on("madvise", [](long *with) { return with[2] == MADV_POPULATE_WRITE ? std::optional<long>(0) : std::nullopt; });
  count = 0;
  OK(try_allocate(size, [](auto &it) {
    it.backing = PINNED_BACKING_PAGEABLE, it.flags = PINNED_SHAREABLE, it.huge_pages = PINNED_HUGE_PAGES_OFF;
  }));
  return count;
}

} // namespace

TEST(a_request_measures_the_headroom_less_often_the_more_is_free, NONE) {
  const int at_admission = measurements_for(256 * MiB, 256 * GiB);
  CHECK_EQ(measurements_for(2 * GiB, 256 * GiB), at_admission);
  CHECK_LE(at_admission + 16, measurements_for(2 * GiB, 4 * GiB));
}
