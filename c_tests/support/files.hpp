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
// A counter of /proc/self/io, such as "syscr" for the calls that read.
uint64_t io_count(const char *field);
