// The files of the benchmark, and the plain reads that we are compared with.
#pragma once

#include "checked.hpp"

#include <fcntl.h>

// A file under $TMPDIR, which has to be on a disk. It has no name, so nothing is left behind.
struct TemporaryFile {
  explicit TemporaryFile(int access = O_RDWR) {
    const char *folder = std::getenv("TMPDIR");
    fd = open(folder ? folder : "/var/tmp", O_TMPFILE | access, 0600);
    require(fd >= 0, "The benchmark cannot make its file; set TMPDIR to a folder on a disk.");
  }
  // Opens the same file again, with other flags.
  TemporaryFile(const TemporaryFile &file, int flags) : fd(open(file.path().c_str(), flags)) {
    require(fd >= 0, "The benchmark cannot reopen its file; set TMPDIR to a folder on a disk that takes O_DIRECT.");
  }
  TemporaryFile(const TemporaryFile &) = delete;
  ~TemporaryFile() { close(fd); }

  std::string path() const { return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(fd); }
  void append(const void *bytes, size_t count) const {
    require(write(fd, bytes, count) == ssize_t(count), "The disk is full.");
  }
  // Only clean pages can be dropped. The sync costs nothing once the file is on the disk.
  void evict() const { fdatasync(fd), posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED); }

  int fd;
};

// Reads `size` bytes from `offset` on, `step` bytes in each call.
inline void read_on_threads(int fd, char *memory, size_t size, size_t offset, int threads, size_t step) {
  std::atomic<size_t> next = 0;
  on_threads(threads, [&](int, auto) {
    for (size_t at; (at = next.fetch_add(step)) < size;)
      require(pread(fd, memory + at, step, offset + at) == ssize_t(step), "A read failed.");
  });
}
