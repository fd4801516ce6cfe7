// The header of a safetensors file, as the example reads it.
#include "safetensors.hpp"

#include <cassert>
#include <sys/mman.h>

static void read_file(const std::string &bytes) {
  static const int fd = memfd_create("fuzz", 0);
  const bool written = ftruncate(fd, 0) == 0 && pwrite(fd, bytes.data(), bytes.size(), 0) == ssize_t(bytes.size());
  assert(written);
  std::vector<safetensors::Tensor> tensors;
  try {
    tensors = safetensors::read_header(fd);
  } catch (const std::runtime_error &error) {
    const std::string_view message = error.what();
    assert(std::none_of(message.begin(), message.end(), [](unsigned char c) { return c < ' '; }));
    return;
  }
  // The tensors fill the end of the file, and their names survive being quoted.
  uint64_t end = bytes.size();
  for (auto tensor = tensors.rbegin(); tensor != tensors.rend(); end = tensor++->offset) {
    assert(tensor->offset >= 8 && tensor->offset <= end && tensor->size == end - tensor->offset);
    const std::string quoted = safetensors::quote(tensor->name);
    assert(safetensors::detail::Json(quoted).string() == tensor->name);
  }
}

// The input is tried as a whole file. Few of those have the right length in front, so it is also tried as a byte that
// sizes the data, and then the JSON.
extern "C" int LLVMFuzzerTestOneInput(const char *input, size_t size) {
  read_file({input, size});
  if (size == 0) return 0;
  std::string file;
  for (int shift = 0; shift < 64; shift += 8) file += char((size - 1) >> shift);
  read_file(file.append(input + 1, size - 1).append(input[0] & 31, '\0'));
  return 0;
}
