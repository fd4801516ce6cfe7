#include "files.hpp"

#include <cinttypes>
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

static uint64_t io_count(const char *field) {
  std::ifstream counters("/proc/self/io");
  uint64_t value = 0, wanted = 0, any = 0;
  for (std::string name; counters >> name >> value; any |= value)
    if (name == std::string(field) + ":") wanted = value;
  if (!any) skip("this kernel does not count a process's reads and writes");
  return wanted;
}

uint64_t io_during(const char *field, const std::function<void()> &body) {
  const uint64_t before = io_count(field);
  body();
  return io_count(field) - before;
}

pinned_status_t copy_files(FileCall call, const Copier &copier, const FileList &list, const Lane &lane,
                           const FileOptions &options) {
  if (!options.flags && !options.progress) return call(copier, list.data(), list.size(), nullptr, lane);
  pinned_file_options_t given = PINNED_INIT(pinned_file_options_t);
  given.flags = options.flags, given.progress_data = const_cast<FileOptions *>(&options);
  if (options.progress)
    given.progress = [](uint64_t done, uint64_t total, void *data) -> int32_t {
      return !static_cast<const FileOptions *>(data)->progress(done, total);
    };
  return call(copier, list.data(), list.size(), &given, lane);
}

FileList file_entries(char *memory, int fd, size_t count, size_t bytes, size_t gap) {
  FileList list;
  for (size_t i = 0; i < count; i++) list.push_back({memory + i * (bytes + gap), bytes, i * bytes, fd, 0});
  return list;
}

Account last_account() {
  const std::string message = pinned_last_error();
  const size_t bytes = message.rfind("; ", message.find(" bytes were done")), entries = message.find("the first ");
  Account account = {};
  CHECK(bytes != message.npos &&
        std::sscanf(&message[bytes], "; %" SCNu64 " of %" SCNu64, &account.done, &account.total) == 2);
  if (entries != message.npos)
    CHECK(std::sscanf(&message[entries], "the first %" SCNu64, &account.complete_entries) == 1);
  return account;
}
