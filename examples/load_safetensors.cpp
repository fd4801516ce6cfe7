// Loads a safetensors file, or all the shards of a checkpoint, with one call of pinned_read_files and a progress bar.
// Each tensor gets a buffer of its own on GPU 0.
//
//   --direct     reads with O_DIRECT, past the page cache
//   --checksums  reads each tensor back from the GPU, and prints its name, dtype, shape and CRC-32
#include "driver.hpp"
#include "safetensors.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <cinttypes>
#include <fcntl.h>
#include <pinned.h>
#include <set>

namespace {

using safetensors::Tensor;

// A tensor, and where it is read from and to.
struct Weight {
  Tensor tensor;
  int fd;
  void *device = nullptr; // stays NULL if the tensor is empty
};

void check(pinned_status_t status) {
  if (status != PINNED_OK) throw std::runtime_error(pinned_last_error());
}

// On a terminal it redraws one line at each percent. Anywhere else it adds a line at each tenth.
class ProgressBar {
public:
  explicit ProgressBar(uint64_t total) : total_(total) { show(0); }
  ~ProgressBar() {
    if (terminal_) std::fputc('\n', stderr);
  }

  void show(uint64_t done) {
    const int percent = total_ ? int(100 * done / total_) : 100, step = terminal_ ? percent : percent / 10;
    if (step == drawn_) return;
    drawn_ = step;
    std::fprintf(stderr, "%s[%-25s] %3d%% %.1f of %.1f MB%s", terminal_ ? "\r" : "",
                 std::string(percent / 4, '#').c_str(), percent, done / 1e6, total_ / 1e6, terminal_ ? "" : "\n");
  }

private:
  const bool terminal_ = isatty(STDERR_FILENO);
  uint64_t total_;
  int drawn_ = -1;
};

// Opens a file and adds its tensors to `weights`. `names` has those of the shards before it.
int add_shard(const char *path, bool direct, std::vector<Weight> &weights, std::set<std::string> &names) try {
  const int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) throw std::runtime_error(std::strerror(errno));
  for (const Tensor &tensor : safetensors::read_header(fd)) {
    if (!names.insert(tensor.name).second)
      throw std::runtime_error("tensor " + safetensors::quote(tensor.name) + " is in an earlier file too");
    weights.push_back({tensor, fd});
  }
  // The copier aligns direct reads itself, wherever a tensor lies.
  if (direct && fcntl(fd, F_SETFL, O_DIRECT) != 0)
    throw std::runtime_error("its file system does not take O_DIRECT; leave out --direct");
  return fd;
} catch (const std::exception &error) {
  throw std::runtime_error(std::string(path) + ": " + error.what());
}

void upload(pinned_copier_t *copier, std::vector<Weight> &weights, uint64_t total, cu::Stream stream) {
  std::vector<pinned_file_copy_t> copies;
  for (Weight &weight : weights) {
    pinned_device_buffer_t buffer = PINNED_INIT(pinned_device_buffer_t);
    check(pinned_device_alloc(0, weight.tensor.size, &buffer));
    weight.device = buffer.ptr;
    copies.push_back({weight.device, weight.tensor.size, weight.tensor.offset, weight.fd, 0});
  }

  ProgressBar bar(total);
  pinned_file_options_t options = PINNED_INIT(pinned_file_options_t);
  options.progress_data = &bar;
  options.progress = [](uint64_t done, uint64_t, void *data) -> int32_t {
    static_cast<ProgressBar *>(data)->show(done);
    return 0; // anything else cancels the load
  };
  check(pinned_read_files(copier, copies.data(), copies.size(), &options, stream));
  // The reads have ended, but the last copies may still be on their way. Work queued on this stream need not wait.
  CU(StreamSynchronize(stream));
}

// The same as zlib's.
uint32_t crc32(uint32_t crc, const std::vector<uint8_t> &bytes) {
  static const auto table = [] {
    std::array<uint32_t, 256> entries;
    for (uint32_t i = 0; i < 256; i++) {
      entries[i] = i;
      for (int bit = 0; bit < 8; bit++) entries[i] = entries[i] >> 1 ^ (entries[i] & 1 ? 0xedb88320 : 0);
    }
    return entries;
  }();
  crc = ~crc;
  for (uint8_t byte : bytes) crc = crc >> 8 ^ table[(crc ^ byte) & 0xff];
  return ~crc;
}

void print_checksum(pinned_copier_t *copier, const Tensor &tensor, const void *buffer, cu::Stream stream) {
  constexpr uint64_t slice = 256 << 20;
  uint32_t crc = 0;
  std::vector<uint8_t> bytes; // pageable, so it is filled when the read returns
  for (uint64_t at = 0; at < tensor.size; at += slice) {
    bytes.resize(std::min(slice, tensor.size - at));
    check(pinned_device_read(copier, bytes.data(), buffer, at, bytes.size(), stream));
    crc = crc32(crc, bytes);
  }
  std::string shape;
  for (uint64_t extent : tensor.shape) shape += (shape.empty() ? "" : ",") + std::to_string(extent);
  std::printf("%s %s [%s] %08" PRIx32 "\n", safetensors::quote(tensor.name).c_str(), tensor.dtype.c_str(),
              shape.c_str(), crc);
}

void load(const std::vector<const char *> &paths, bool direct, bool checksums) {
  std::vector<Weight> weights;
  std::set<std::string> names;
  std::vector<int> files;
  for (const char *path : paths) files.push_back(add_shard(path, direct, weights, names));
  uint64_t total = 0;
  for (const Weight &weight : weights) total += weight.tensor.size;

  if (!cu::use_gpu(0)) throw std::runtime_error("there is no CUDA GPU to load the tensors onto");
  cu::Stream stream = nullptr;
  CU(StreamCreate(&stream, cu::non_blocking));
  pinned_copier_t *copier = nullptr;
  check(pinned_copier_create(nullptr, &copier));

  const auto start = std::chrono::steady_clock::now();
  upload(copier, weights, total, stream);
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();

  if (checksums)
    for (const Weight &weight : weights) print_checksum(copier, weight.tensor, weight.device, stream);
  std::printf("Loaded %zu tensors, %" PRIu64 " bytes, in %.3f s with %s reads: %.2f GB/s\n", weights.size(), total,
              seconds, fcntl(files[0], F_GETFL) & O_DIRECT ? "direct" : "buffered", total / seconds / 1e9);

  for (const Weight &weight : weights) check(pinned_device_free(weight.device));
  check(pinned_copier_destroy(copier));
  CU(StreamDestroy(stream));
  for (int fd : files) close(fd);
}

} // namespace

int main(int count, char **arguments) {
  bool direct = false, checksums = false;
  std::vector<const char *> paths;
  for (int i = 1; i < count; i++) {
    if (std::strcmp(arguments[i], "--direct") == 0)
      direct = true;
    else if (std::strcmp(arguments[i], "--checksums") == 0)
      checksums = true;
    else
      paths.push_back(arguments[i]);
  }
  if (paths.empty() || std::any_of(paths.begin(), paths.end(), [](const char *path) { return path[0] == '-'; })) {
    std::fputs("usage: load_safetensors [--direct] [--checksums] FILE...\n", stderr);
    return 2;
  }
  try {
    load(paths, direct, checksums);
  } catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
