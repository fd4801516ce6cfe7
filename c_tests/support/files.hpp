// Files for the tests of copies.
#pragma once

#include "copier.hpp"

#include <fcntl.h>
#include <unistd.h>

// A file with no name, beside the tests and so on a disk, opened again with `flags`.
int file_of(const Bytes &bytes, int flags = O_RDONLY);
// Opens the file of `fd` once more, with a position and flags of its own.
int reopen(int fd, int flags);
// Reads a whole file, however `fd` was opened.
Bytes contents_of(int fd);

// How much a counter of /proc/self/io grows while `body` runs: "syscr" for the calls that read, or "wchar" for the
// bytes that are written, say.
uint64_t io_during(const char *field, const std::function<void()> &body);

// pinned_read_files or pinned_write_files.
using FileCall = decltype(&pinned_read_files);
using FileList = std::vector<pinned_file_copy_t>;

struct FileOptions {
  uint32_t flags = 0;
  // Returns whether to go on.
  std::function<bool(uint64_t done, uint64_t total)> progress = nullptr;
};

pinned_status_t copy_files(FileCall call, const Copier &copier, const FileList &list, const Lane &lane,
                           const FileOptions &options = {});

// Entries of `bytes` each that follow one another in the file, and lie `gap` bytes apart in memory.
FileList file_entries(char *memory, int fd, size_t count, size_t bytes, size_t gap = 0);

// What the last error says was done before a call failed or was cancelled.
struct Account {
  uint64_t done, total, complete_entries;
};
Account last_account();
