// With plenty of free memory, a large request rarely measures the headroom.
#include "support/headroom.hpp"

#include <sys/mman.h>

namespace {

std::atomic<int> count;

// Requests `size` bytes on a machine that has `free` bytes for the first `lasting` measurements, and then none.
pinned_status_t request(size_t size, size_t free, int lasting = INT32_MAX) {
  os::pretend_file("/proc/self/mountinfo", "");
  os::pretend_changing_file(
      "/proc/meminfo", [=] { return kb("MemTotal", 2 * free) + kb("MemAvailable", count++ < lasting ? free : MiB); });
  // The library faults shareable memory in with madvise, so this hook keeps it from allocating any.
  os::on("madvise", [](long *with) { return with[2] == MADV_POPULATE_WRITE ? std::optional<long>(0) : std::nullopt; });
  count = 0;
  return try_allocate(size, [](auto &it) {
    it.backing = PINNED_BACKING_PAGEABLE, it.flags = PINNED_SHAREABLE, it.huge_pages = PINNED_HUGE_PAGES_OFF;
  });
}

int measurements_for(size_t size, size_t free) {
  OK(request(size, free));
  return count;
}

} // namespace

TEST(a_request_measures_the_headroom_less_often_the_more_is_free, NONE) {
  const int at_admission = measurements_for(256 * MiB, 256 * GiB);
  // One measurement opens the file twice, and covers at least 256 MiB of a request where there is plenty.
  CHECK_LE(measurements_for(2 * GiB, 256 * GiB), at_admission + 2 * 8);
  CHECK_LE(at_admission + 2 * 14, measurements_for(2 * GiB, 4 * GiB));
}

TEST(a_request_stops_when_memory_runs_out_however_much_was_free_at_first, NONE) {
  const int at_admission = measurements_for(256 * MiB, 1024 * GiB);
  REFUSED(request(GiB, 1024 * GiB, at_admission), OUT_OF_MEMORY, "to spare");
}
