// Prints the lines that compare.py reads.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string_view>
#include <vector>

// Prints the median time of `work`, divided by the `count` of things that it does.
template <class Work> void report_time(const char *name, int rounds, int count, Work work) {
  std::vector<double> seconds;
  for (int round = 0; round < rounds; round++) {
    const auto start = std::chrono::steady_clock::now();
    work();
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(seconds.begin(), seconds.end());
  std::printf("time\t%s\t%.9f\n", name, seconds[seconds.size() / 2] / count);
}

// Prints a hash of bytes that have to be the same in every run.
inline void report_result(const char *name, const void *bytes, size_t size) {
  std::printf("result\t%s\t%zx\n", name, std::hash<std::string_view>()({static_cast<const char *>(bytes), size}));
}
