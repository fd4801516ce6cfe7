// The work that checking a copy takes: driver calls, allocations, and bytes of bookkeeping moved.
#include "support/copier.hpp"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

// The range spans the padding that AddressSanitizer puts between globals, so it must not check these reads.
[[gnu::no_sanitize_address]] size_t replace_words(uintptr_t start, uintptr_t end, void *old_value, void *new_value) {
  size_t count = 0;
  for (uintptr_t at = end - end % sizeof(void *); at >= start + sizeof(void *); at -= sizeof(void *))
    if (void *&word = reinterpret_cast<void **>(at)[-1]; word == old_value) word = new_value, count++;
  return count;
}

// Points the library's imports of the C function `name` at `replacement`. Calls from other objects are not affected.
void redirect_import(const char *name, void *replacement) {
  struct Search {
    void *original, *replacement;
    size_t found;
  } search{dlsym(RTLD_DEFAULT, name), replacement, 0};
  auto visit = [](dl_phdr_info *object, size_t, void *data) {
    Search &search = *static_cast<Search *>(data);
    if (!std::strstr(object->dlpi_name, "libpinned")) return 0;
    for (int i = 0; i < object->dlpi_phnum; i++) {
      // The addresses of imports are in the segment that the loader makes read-only.
      if (object->dlpi_phdr[i].p_type != PT_GNU_RELRO) continue;
      const uintptr_t start = object->dlpi_addr + object->dlpi_phdr[i].p_vaddr;
      const uintptr_t end = start + object->dlpi_phdr[i].p_memsz, page = start - start % getpagesize();
      CHECK(mprotect(reinterpret_cast<void *>(page), end - page, PROT_READ | PROT_WRITE) == 0);
      search.found += replace_words(start, end, search.original, search.replacement);
    }
    return 0;
  };
  dl_iterate_phdr(visit, &search);
  CHECK_LE(1, search.found);
}

std::atomic<uint64_t> bytes_moved = 0, allocations = 0, bytes_allocated = 0;

void *counting_memmove(void *to, const void *from, size_t size) {
  return bytes_moved += size, std::memmove(to, from, size);
}

void *counting_malloc(size_t size) { return allocations++, bytes_allocated += size, std::malloc(size); }

} // namespace

TEST(a_repeated_batch_reuses_the_lists_of_the_one_before, SIM) {
  const Copier copier;
  const Lane lane;
  const size_t count = 2048, size = 256;
  char *host = allocate(2 * count * size);
  std::vector<pinned_copy_t> copies;
  for (size_t i = 0; i < count; i++) copies.push_back({on_gpu(lane) + i * size, host + 2 * i * size, size});
  redirect_import("malloc", reinterpret_cast<void *>(counting_malloc));
  const auto bytes_for_a_batch = [&] {
    bytes_allocated = 0;
    OK(pinned_copy_batch(copier, copies.data(), count, lane));
    CU(StreamSynchronize(lane));
    return bytes_allocated.load();
  };
  const uint64_t first = bytes_for_a_batch();
  CHECK_LE(3 * bytes_for_a_batch(), first);
}

TEST(ten_times_the_buffers_in_a_batch_cost_ten_times_the_work, SIM) {
  const Copier copier;
  const Lane lane;
  char *host = allocate(KiB);
  // The addresses fall, which is the worst order for a sorted list.
  std::vector<pinned_copy_t> copies;
  while (copies.size() < 4000) {
    cu::DevicePointer buffer = 0;
    CU(MemAlloc(&buffer, KiB));
    copies.push_back({reinterpret_cast<void *>(buffer), host, KiB});
  }
  std::sort(copies.begin(), copies.end(), [](auto &a, auto &b) { return std::greater<>()(a.dst, b.dst); });
  redirect_import("memmove", reinterpret_cast<void *>(counting_memmove));
  auto work_of = [&](size_t count) {
    const uint64_t calls = sim::count("cu");
    bytes_moved = 0;
    OK(pinned_copy_batch(copier, copies.data(), count, lane));
    const std::pair<uint64_t, uint64_t> work{sim::count("cu") - calls, bytes_moved};
    return CU(StreamSynchronize(lane.stream)), work;
  };
  work_of(400);
  const auto [few_calls, few_bytes] = work_of(400);
  const auto [many_calls, many_bytes] = work_of(4000);
  CHECK_LE(many_calls, 10 * few_calls);
  CHECK_LE(many_bytes, 12 * few_bytes);
}

TEST(a_small_copy_makes_one_query_and_allocates_nothing, SIM) {
  const Copier copier;
  const Lane lane;
  char *registered = map_untouched(MiB);
  OK(pinned_register(registered, MiB, 0));
  redirect_import("malloc", reinterpret_cast<void *>(counting_malloc));
  // Each copy checks for a capture, queries the host end, and copies. Recording a use takes three more calls.
  for (auto [host, calls] : {std::pair{map_untouched(MiB), 3}, {allocate(KiB), 6}, {registered, 6}}) {
    // The first copies create the events that later ones reuse.
    for (int i = 0; i < 200; i++) {
      OK(pinned_upload(copier, on_gpu(lane), host, KiB, lane));
      CU(StreamSynchronize(lane.stream));
    }
    if (calls > 3) OK(pinned_wait(host, PINNED_WAIT_FOREVER));
    const uint64_t calls_before = sim::count("cu"), allocations_before = allocations;
    OK(pinned_upload(copier, on_gpu(lane), host, KiB, lane));
    OK(pinned_download(copier, host, on_gpu(lane), KiB, lane));
    CHECK_EQ(sim::count("cu") - calls_before, 2 * calls);
    CHECK_EQ(allocations, allocations_before);
  }
}
