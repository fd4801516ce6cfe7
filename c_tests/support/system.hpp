// Stands between the library and the C library, to fail its system calls on demand or to show it another machine.
#pragma once

#include <cerrno>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace os {

// As sim::fail does for the driver's calls.
void fail(const char *call_or_empty, uint64_t count, uint64_t skip = 0);
uint64_t heal();

// Is given a call's arguments, which it may change. It answers for the system, or gives nothing to let the call go on.
using Hook = std::function<std::optional<long>(long *arguments)>;
// None of these may race with a call of the library's.
void on(const char *call, Hook hook);
void pretend_file(const std::string &path, const std::string &contents);
// `contents` is called each time that the library opens the file.
void pretend_changing_file(const std::string &path, std::function<std::string()> contents);

inline std::optional<long> refuse(int error) { return errno = error, -1; }

} // namespace os
