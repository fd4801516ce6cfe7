// pinned_upload_file beside mmap, safetensors and the disk itself.
#include "checked.hpp"
#include "rows.hpp"

#include <cmath>
#include <fcntl.h>
#include <unistd.h>

namespace {

constexpr size_t size = 4 * GiB, tensor = 64 * MiB, header = 8 * KiB;

double rate(double time) { return size / time / 1e9; }

// A safetensors file under $TMPDIR, which has to be on a disk. It has no name, so nothing is left behind.
class Weights {
public:
  explicit Weights(const Bench &bench) {
    const char *folder = std::getenv("TMPDIR");
    fd = open(folder ? folder : "/var/tmp", O_TMPFILE | O_RDWR, 0600);
    require(fd >= 0, "The benchmark cannot make its file; set TMPDIR to a folder on a disk.");
    std::string text;
    for (size_t at = 0; at < size; at += tensor)
      text += (at ? ",\"w" : "{\"w") + std::to_string(at / tensor) + "\":{\"dtype\":\"U8\",\"shape\":[" +
              std::to_string(tensor) + "],\"data_offsets\":[" + std::to_string(at) + "," + std::to_string(at + tensor) +
              "]}";
    const uint64_t length = header - 8;
    (text += "}").resize(length, ' ');
    fill(bench.mirror, size);
    append(&length, 8), append(text.data(), length);
    for (size_t at = 0; at < size; at += tensor) append(bench.mirror + at, tensor);
    fsync(fd);
  }
  ~Weights() { close(fd); }
  std::string path() const { return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(fd); }
  void evict() const { posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED); }
  int fd;

private:
  void append(const void *bytes, size_t count) const {
    require(write(fd, bytes, count) == ssize_t(count), "The disk is full.");
  }
};

double load(const Bench &bench, const Copier &copier, int fd) {
  return bench.upload(size,
                      [&] { check(pinned_upload_file(copier, bench.pointer(), fd, header, size, bench.stream)); });
}

// The seconds that safetensors takes, or NaN without it.
double safetensors(const Weights &weights) {
  double time = NAN;
  if (FILE *output = popen(("python3 '" BENCH_SOURCE "/safetensors_peer.py' " + weights.path()).c_str(), "r")) {
    if (std::fscanf(output, "%lf", &time) != 1) time = NAN;
    pclose(output);
  }
  return time;
}

// Reads the file into memory that is ready for it, and no further.
double read_only(const Bench &bench, int fd, int threads, size_t step) {
  std::atomic<size_t> next = 0;
  return seconds([&] {
    on_threads(threads, [&](int, auto) {
      for (size_t at; (at = next.fetch_add(step)) < size;)
        require(pread(fd, bench.mirror + at, step, header + at) == ssize_t(step), "A read failed.");
    });
  });
}

} // namespace

void cached_file() {
  const Bench bench(size);
  const Weights weights(bench);
  const Copier copier;
  auto mapped = [&](int flags) {
    return bench.upload(size, [&] {
      void *file = mmap(nullptr, header + size, PROT_READ, MAP_SHARED | flags, weights.fd, 0);
      CU(MemcpyHtoD(bench.device, static_cast<char *>(file) + header, size));
      CU(StreamSynchronize(nullptr));
      munmap(file, header + size);
    });
  };
  const auto time =
      in_turns(5, {[&] { return load(bench, copier, weights.fd); }, [&] { return mapped(0); },
                   [&] { return mapped(MAP_POPULATE); }, [&] { return read_only(bench, weights.fd, 16, MiB); }});
  const double best_mapped = std::min(time[1], time[2]), peer = safetensors(weights);
  std::printf(
      "A 4 GiB file in the page cache, GB/s\n  copier %.1f  mmap and cuMemcpy %.1f (%.2fx)  safetensors %.1f (%.2fx)\n",
      rate(time[0]), rate(best_mapped), best_mapped / time[0], rate(peer), peer / time[0]);
  std::printf("  pread alone, on 16 threads, %.1f\n", rate(time[3]));
}

void uncached_file() {
  const Bench bench(size);
  const Weights weights(bench);
  const Copier copier;
  const int direct = open(weights.path().c_str(), O_RDONLY | O_DIRECT);
  require(direct >= 0, "The benchmark's file takes no O_DIRECT; set TMPDIR to a folder on a disk.");
  const auto time = in_turns(3,
                             {[&] { return weights.evict(), load(bench, copier, direct); },
                              [&] { return weights.evict(), load(bench, copier, weights.fd); },
                              [&] { return weights.evict(), read_only(bench, direct, 16, MiB); },
                              [&] { return weights.evict(), read_only(bench, direct, 4, 16 * MiB); },
                              [&] { return weights.evict(), read_only(bench, weights.fd, 1, 16 * MiB); }},
                             false);
  close(direct);
  const double disk = std::min({time[2], time[3], time[4]});
  std::printf(
      "The same file, not cached, GB/s\n  the disk %.2f  copier, direct %.2f (%.0f%%)  buffered %.2f (%.0f%%)\n",
      rate(disk), rate(time[0]), 100 * disk / time[0], rate(time[1]), 100 * disk / time[1]);
  std::printf("  buffered reads alone %.2f\n", rate(time[4]));
}
