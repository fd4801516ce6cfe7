// pinned_upload_file beside mmap and safetensors.
#include "checked.hpp"
#include "rows.hpp"
#include "temporary_file.hpp"

#include <cmath>

namespace {

constexpr size_t size = 4 * GiB, tensor = 64 * MiB, header = 8 * KiB;

double rate(double time) { return size / time / 1e9; }

// A safetensors file.
struct Weights : TemporaryFile {
  explicit Weights(const Bench &bench) {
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
                   [&] { return mapped(MAP_POPULATE); },
                   [&] { return seconds([&] { read_on_threads(weights.fd, bench.mirror, size, header, 16, MiB); }); }});
  const double best_mapped = std::min(time[1], time[2]), peer = safetensors(weights);
  std::printf(
      "A 4 GiB file in the page cache, GB/s\n  copier %.1f  mmap and cuMemcpy %.1f (%.2fx)  safetensors %.1f (%.2fx)\n",
      rate(time[0]), rate(best_mapped), best_mapped / time[0], rate(peer), peer / time[0]);
  std::printf("  pread alone, on 16 threads, %.1f\n", rate(time[3]));
}
