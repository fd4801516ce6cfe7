// How much free memory a registration needs, for each kind of mapping.
#include "support/headroom.hpp"

#include <fcntl.h>
#include <fstream>
#include <linux/magic.h>
#include <sstream>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

namespace {

// A file on disk, in the page cache.
struct CachedFile {
  explicit CachedFile(size_t bytes) : size(bytes), fd(mkstemp(name.data())) {
    const std::vector<char> part(MiB, 7);
    for (size_t at = 0; at < size; at += MiB) CHECK_EQ(write(fd, part.data(), MiB), MiB);
  }
  ~CachedFile() { unlink(name.c_str()); }
  char *map(int protection, int flags) const {
    void *memory = mmap(nullptr, size, protection, flags, fd, 0);
    CHECK(memory != MAP_FAILED);
    return static_cast<char *>(memory);
  }

  std::string name = "cached-XXXXXX";
  size_t size;
  int fd;
};

void need_a_disk() {
  struct statfs here;
  if (statfs(".", &here) != 0 || here.f_type == TMPFS_MAGIC) skip("the working directory is not on a disk");
}

// Runs `body` as this kernel lists mappings, and again as one before 6.11 does: only as text.
void with_either_list_of_mappings(const std::function<void()> &body) {
  body();
  in_case("the text of /proc/self/maps");
  os::pretend_changing_file("/proc/self/maps", [] {
    std::ostringstream text;
    text << std::ifstream("/proc/self/maps").rdbuf();
    return text.str();
  });
  body();
}

} // namespace

// The simulated driver touches nothing, so the machine needs to have no such pages.
TEST(the_callers_reserved_huge_pages_need_no_headroom, SIMS) {
  const size_t size = GiB;
  std::vector<void *> mappings;
  const int file = memfd_create("huge", MFD_HUGETLB), protection = PROT_READ | PROT_WRITE;
  if (file < 0 || ftruncate(file, size) != 0) skip("this kernel has no reserved huge pages");
  for (int sharing : {MAP_PRIVATE, MAP_SHARED})
    mappings.push_back(mmap(nullptr, size, protection, sharing | MAP_ANONYMOUS | MAP_HUGETLB | MAP_NORESERVE, -1, 0));
  mappings.push_back(mmap(nullptr, size, protection, MAP_SHARED | MAP_NORESERVE, file, 0));
  const Cgroup full(GiB, [] { return GiB; });
  with_either_list_of_mappings([&] {
    for (void *memory : mappings) {
      OK(pinned_register(memory, size, PINNED_READ_ONLY));
      OK(pinned_unregister(memory));
    }
    REFUSED(pinned_register(map_untouched(size), size, PINNED_READ_ONLY), OUT_OF_MEMORY, "to spare");
  });
  // A leak check would read them, and fault on every word.
  for (void *memory : mappings) CHECK(munmap(memory, size) == 0);
}

TEST(the_copy_of_a_private_file_mapping_needs_headroom, ANY) {
  const CachedFile file(32 * MiB);
  const Cgroup cgroup(24 * MiB + margin);
  with_either_list_of_mappings([&] {
    char *memory = file.map(PROT_READ | PROT_WRITE, MAP_PRIVATE), *read_only = file.map(PROT_READ, MAP_PRIVATE);
    for (uint32_t flags : {0, PINNED_READ_ONLY})
      REFUSED(pinned_register(memory, file.size, flags), OUT_OF_MEMORY, "32 MiB is needed");
    if (has_cuda()) REFUSED(pinned_register(read_only, file.size, PINNED_READ_ONLY), OUT_OF_MEMORY, "32 MiB is needed");
    // Pages that were written have been copied already.
    std::memset(memory + 8 * MiB, 1, 16 * MiB);
    OK(pinned_register(memory, file.size, 0));
    OK(pinned_unregister(memory));
  });
}

TEST(anonymous_memory_needs_headroom_until_it_is_written, ANY) {
  const Cgroup full(GiB, [] { return GiB; });
  const size_t size = 8 * MiB;
  char *memory = map_untouched(size);
  CHECK_EQ(std::count(memory, memory + size, 0), size);
  REFUSED(pinned_register(memory, size, 0), OUT_OF_MEMORY, "8 MiB is needed");
  fill(memory, size, 1);
  OK(pinned_register(memory, size, 0));
  OK(pinned_unregister(memory));
}

TEST(a_file_that_mincore_lies_about_counts_as_absent, NONE) {
  // The test's own files are its own, so it maps one of root's as another user.
  if (geteuid() == 0 && seteuid(65534) != 0) skip("it cannot become another user");
  const int fd = open("/bin/sh", O_RDONLY);
  const size_t size = lseek(fd, 0, SEEK_END);
  void *memory = mmap(nullptr, size, PROT_READ, MAP_SHARED, fd, 0);
  struct stat status;
  if (fstat(fd, &status) != 0 || status.st_uid == geteuid()) skip("the shell belongs to this user");
  const Cgroup full(GiB, [] { return GiB; });
  REFUSED(pinned_register(memory, size, PINNED_READ_ONLY), OUT_OF_MEMORY, "to spare");
}

TEST(page_cache_that_is_pinned_no_longer_counts_as_free, CUDA) {
  need_a_disk();
  const CachedFile file(32 * MiB);
  char *memory = file.map(PROT_READ, MAP_SHARED);
  const Cgroup cgroup(GiB, [] { return GiB - margin - 8 * MiB; });
  with_either_list_of_mappings([&] {
    cgroup.set("memory.stat", "inactive_file " + std::to_string(40 * MiB) + "\n");
    CHECK_EQ(room(), 48 * MiB);
    OK(pinned_register(memory, file.size, PINNED_READ_ONLY));
    CHECK_EQ(room(), 16 * MiB);
    REFUSED(try_touch(32 * MiB), OUT_OF_MEMORY, "has only 16 MiB to spare");
    OK(pinned_unregister(memory));
    CHECK_EQ(room(), 48 * MiB);

    // Another cgroup is charged for the file.
    cgroup.set("memory.stat", "");
    OK(pinned_register(memory, file.size, PINNED_READ_ONLY));
    CHECK_EQ(room(), 8 * MiB);
    OK(pinned_unregister(memory));
  });
  pretend_machine(24 * MiB + margin);
  REFUSED(pinned_register(memory, file.size, PINNED_READ_ONLY), OUT_OF_MEMORY, "the machine has only 24 MiB");
}
