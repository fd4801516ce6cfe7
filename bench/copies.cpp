// pinned_upload and pinned_download beside the driver's own copies.
#include "checked.hpp"
#include "rows.hpp"

#include <memory>

namespace {

using Copy = std::function<void(bool up, char *host, size_t size)>;

Copy through(const Copier &copier, const Bench &bench) {
  return [&](bool up, char *host, size_t size) {
    check(up ? pinned_upload(copier, bench.pointer(), host, size, bench.stream)
             : pinned_download(copier, host, bench.pointer(), size, bench.stream));
  };
}

Copy asynchronously(const Bench &bench) {
  return [&](bool up, char *host, size_t size) {
    up ? CU(MemcpyHtoDAsync(bench.device, host, size, bench.stream))
       : CU(MemcpyDtoHAsync(host, bench.device, size, bench.stream));
  };
}

std::function<double()> timed(const Bench &bench, const Copy &copy, bool up, char *host, size_t size) {
  return [=, &bench] {
    const auto run = [&] { copy(up, host, size); };
    return up ? bench.upload(size, run) : bench.download(host, size, run);
  };
}

// Memory from malloc, and a block of ours, with the same data as the GPU.
struct Sources {
  explicit Sources(const Bench &bench) { fill(pageable.get(), GiB), fill(pinned, GiB), bench.fill_device(GiB); }
  ~Sources() { check(pinned_free_sync(pinned)); }
  std::unique_ptr<char[]> pageable{new char[GiB]};
  char *pinned = static_cast<char *>(PinnedAlloc().get(GiB));
};

} // namespace

void pageable_gibibyte() {
  const Bench bench(GiB);
  const Sources sources(bench);
  const Copier copier, cached(PINNED_CACHED_STORES), streaming(PINNED_STREAMING_STORES);
  const Copy plain = [&](bool up, char *host, size_t size) {
    up ? CU(MemcpyHtoD(bench.device, host, size)) : CU(MemcpyDtoH(host, bench.device, size));
    CU(StreamSynchronize(nullptr));
  };
  std::printf("1 GiB of pageable memory, GB/s; %u threads, %.0f MiB of staging\n", copier.stats().threads,
              double(copier.stats().staging_bytes) / MiB);
  for (bool up : {true, false}) {
    std::vector<std::function<double()>> contenders = {timed(bench, asynchronously(bench), up, sources.pinned, GiB)};
    for (const Copy &copy : {plain, through(copier, bench), through(cached, bench), through(streaming, bench)})
      contenders.push_back(timed(bench, copy, up, sources.pageable.get(), GiB));
    const auto time = in_turns(5, contenders);
    auto rate = [&](int i) { return GiB / time[i] / 1e9; };
    std::printf(
        "  %-4s copier %.1f  cuMemcpy %.1f (%.2fx)  link %.1f (%.0f%%)  with memcpy %.1f, streaming stores %.1f\n",
        up ? "up" : "down", rate(2), rate(1), time[1] / time[2], rate(0), 100 * time[0] / time[2], rate(3), rate(4));
  }
}

void every_size() {
  const Bench bench(GiB);
  const Sources sources(bench);
  const Copier copier;
  std::puts("A copy and the wait for it, us: copier / cuMemcpyAsync; * is slower by over 10% and over 1 us\n"
            "  size          pageable up       pageable down           pinned up         pinned down");
  for (size_t size = KiB; size <= GiB; size *= size < 16 * MiB ? 2 : 4) {
    std::printf("  %-8s", size_name(size).c_str());
    for (char *host : {sources.pageable.get(), sources.pinned})
      for (bool up : {true, false}) {
        const auto time = in_turns(size <= MiB        ? 301
                                   : size <= 16 * MiB ? 21
                                                      : 3,
                                   {timed(bench, through(copier, bench), up, host, size),
                                    timed(bench, asynchronously(bench), up, host, size)});
        const bool slower = time[0] > std::max(1.1 * time[1], time[1] + 1e-6);
        std::printf(" %8.1f /%8.1f%c", time[0] * 1e6, time[1] * 1e6, slower ? '*' : ' ');
      }
    std::puts("");
  }
}
