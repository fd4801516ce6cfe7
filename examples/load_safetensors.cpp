// Loads each tensor of a safetensors file into a buffer of its own on GPU 0, with a progress bar.
//
//   --direct     reads with O_DIRECT, past the page cache
//   --checksums  reads each tensor back from the GPU, and prints its name, dtype, shape and CRC-32
#include "driver.hpp"
#include "safetensors.hpp"

#include <array>
#include <chrono>
#include <cinttypes>
#include <fcntl.h>
#include <pinned.h>

namespace {

using safetensors::Tensor;

// Short enough for the bar to move, and long enough for the copier to keep the disk ahead of its threads.
constexpr uint64_t slice = 256 << 20;

void check(pinned_status_t status) {
  if (status != PINNED_OK) throw std::runtime_error(pinned_last_error());
}

// On a terminal it redraws one line at each percent. Anywhere else it adds a line at each tenth.
class ProgressBar {
public:
  explicit ProgressBar(uint64_t total) : total_(total) { advance(0); }
  ~ProgressBar() {
    if (terminal_) std::fputc('\n', stderr);
  }

  void advance(uint64_t bytes) {
    done_ += bytes;
    const int percent = total_ ? int(100 * done_ / total_) : 100, step = terminal_ ? percent : percent / 10;
    if (step == drawn_) return;
    drawn_ = step;
    std::fprintf(stderr, "%s[%-25s] %3d%% %.1f of %.1f MB%s", terminal_ ? "\r" : "",
                 std::string(percent / 4, '#').c_str(), percent, done_ / 1e6, total_ / 1e6, terminal_ ? "" : "\n");
  }

private:
  const bool terminal_ = isatty(STDERR_FILENO);
  uint64_t total_, done_ = 0;
  int drawn_ = -1;
};

// Gives each tensor's device address, which is NULL for an empty one.
std::vector<void *> upload(pinned_copier_t *copier, int fd, const std::vector<Tensor> &tensors, uint64_t total,
                           cu::Stream stream) {
  ProgressBar bar(total);
  std::vector<void *> buffers;
  for (const Tensor &tensor : tensors) {
    pinned_device_buffer_t buffer = PINNED_INIT(pinned_device_buffer_t);
    check(pinned_device_alloc(0, tensor.size, &buffer));
    buffers.push_back(buffer.ptr);
    for (uint64_t at = 0; at < tensor.size; at += slice) {
      const size_t size = std::min(slice, tensor.size - at);
      check(pinned_upload_file(copier, static_cast<char *>(buffer.ptr) + at, fd, tensor.offset + at, size, stream));
      bar.advance(size);
    }
  }
  // The reads have ended, but the last copies may still be on their way. Work queued on this stream need not wait.
  CU(StreamSynchronize(stream));
  return buffers;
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

void load(const char *path, bool direct, bool checksums) {
  const int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) throw std::runtime_error(std::strerror(errno));
  const std::vector<Tensor> tensors = safetensors::read_header(fd);
  uint64_t total = 0;
  for (const Tensor &tensor : tensors) total += tensor.size;
  // The copier aligns direct reads itself, wherever a tensor lies.
  if (direct && fcntl(fd, F_SETFL, O_DIRECT) != 0)
    throw std::runtime_error("its file system does not take O_DIRECT; leave out --direct");

  if (!cu::use_gpu(0)) throw std::runtime_error("there is no CUDA GPU to load it onto");
  cu::Stream stream = nullptr;
  CU(StreamCreate(&stream, cu::non_blocking));
  pinned_copier_t *copier = nullptr;
  check(pinned_copier_create(nullptr, &copier));

  const auto start = std::chrono::steady_clock::now();
  const std::vector<void *> buffers = upload(copier, fd, tensors, total, stream);
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();

  if (checksums)
    for (size_t i = 0; i < tensors.size(); i++) print_checksum(copier, tensors[i], buffers[i], stream);
  std::printf("Loaded %zu tensors, %" PRIu64 " bytes, in %.3f s with %s reads: %.2f GB/s\n", tensors.size(), total,
              seconds, fcntl(fd, F_GETFL) & O_DIRECT ? "direct" : "buffered", total / seconds / 1e9);

  for (void *buffer : buffers) check(pinned_device_free(buffer));
  check(pinned_copier_destroy(copier));
  CU(StreamDestroy(stream));
  close(fd);
}

} // namespace

int main(int count, char **arguments) {
  bool direct = false, checksums = false;
  std::vector<const char *> rest;
  for (int i = 1; i < count; i++) {
    if (std::strcmp(arguments[i], "--direct") == 0)
      direct = true;
    else if (std::strcmp(arguments[i], "--checksums") == 0)
      checksums = true;
    else
      rest.push_back(arguments[i]);
  }
  if (rest.size() != 1 || rest[0][0] == '-') {
    std::fputs("usage: load_safetensors [--direct] [--checksums] FILE\n", stderr);
    return 2;
  }
  try {
    load(rest[0], direct, checksums);
  } catch (const std::exception &error) {
    std::fprintf(stderr, "%s: %s\n", rest[0], error.what());
    return 1;
  }
}
