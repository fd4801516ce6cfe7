#include "files.hpp"

#include <fstream>

int file_of(const Bytes &bytes, int flags) {
  char name[] = "file-XXXXXX";
  const int fd = mkstemp(name);
  CHECK(write(fd, bytes.data(), bytes.size()) == ssize_t(bytes.size()));
  const int again = open(name, flags);
  unlink(name), close(fd);
  if (again < 0) skip("this file system takes no O_DIRECT");
  return again;
}

int reopen(int fd, int flags) {
  const int again = open(("/proc/self/fd/" + std::to_string(fd)).c_str(), flags);
  if (again < 0) skip("this system cannot open a file that has no name");
  return again;
}

Bytes contents_of(int fd) {
  const int plain = reopen(fd, O_RDONLY);
  Bytes bytes(lseek(plain, 0, SEEK_END));
  CHECK_EQ(pread(plain, bytes.data(), bytes.size(), 0), bytes.size());
  return close(plain), bytes;
}

uint64_t io_count(const char *field) {
  std::ifstream counters("/proc/self/io");
  uint64_t value = 0, wanted = 0, any = 0;
  for (std::string name; counters >> name >> value; any |= value)
    if (name == std::string(field) + ":") wanted = value;
  if (!any) skip("this kernel does not count a process's reads and writes");
  return wanted;
}
