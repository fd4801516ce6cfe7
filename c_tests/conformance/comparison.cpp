#include "comparison.hpp"

#include "symbol.hpp"

#include <cstring>
#include <random>

namespace {

// The bytes of a span that are set and compared: all of them up to large_size, and else 256 pages from end to end.
struct Sample {
  explicit Sample(size_t size)
      : rows(size <= large_size ? 1 : 256), width(rows == 1 ? size : 4 * KiB),
        pitch(rows == 1 ? size : (size - width) / (rows - 1)) {}

  size_t bytes() const { return rows * width; }

  void write_by_cpu(char *span, const char *packed) const {
    for (size_t row = 0; row < rows; row++) std::memcpy(span + row * pitch, packed + row * width, width);
  }
  void read_by_cpu(char *packed, const char *span) const {
    for (size_t row = 0; row < rows; row++) std::memcpy(packed + row * width, span + row * pitch, width);
  }
  void write_by_gpu(char *span, const char *packed) const {
    RUNTIME(cudaMemcpy2DAsync, span, pitch, packed, width, width, rows, cudaMemcpyDefault, nullptr);
  }
  void read_by_gpu(void *packed, const char *span) const {
    RUNTIME(cudaMemcpy2DAsync, packed, width, span, pitch, width, rows, cudaMemcpyDefault, nullptr);
  }

  size_t rows, width, pitch;
};

// Both ends of the neighbouring blocks, and of what the span leaves of its own block.
class Guards {
public:
  Guards(const Block &block, const Span &span) {
    for (char *neighbour : block.neighbours) guard_ends(neighbour, block.size);
    guard_ends(block.start, span.offset);
    guard_ends(block.start + span.offset + span.size, block.size - span.offset - span.size);
  }

  bool are_intact() const {
    for (const auto &[start, size] : guards_)
      if (size_t(std::count(start, start + size, mark)) != size) return false;
    return true;
  }

private:
  static constexpr char mark = 0x33;

  void guard_ends(char *start, size_t size) {
    const size_t width = std::min(size, small_size);
    for (char *guard : {start, start + size - width}) {
      std::memset(guard, mark, width);
      guards_.emplace_back(guard, width);
    }
  }

  std::vector<std::pair<char *, size_t>> guards_;
};

std::string describe(const Refusal &refusal) {
  return refusal.code == 0 ? "success" : std::to_string(refusal.code) + " from " + refusal.function;
}

} // namespace

const char *Comparison::Contents::difference(const Contents &contents, size_t size) const {
  if (std::memcmp(block, contents.block, size) != 0) return "the block";
  if (std::memcmp(device, contents.device, size) != 0) return "the GPU's buffer";
  if (std::memcmp(other, contents.other, size) != 0) return "the other host buffer";
  return nullptr;
}

Comparison::Comparison(const MemoryKind &kind)
    : device_(device_symbol_address()), is_write_combined_(kind.is_write_combined) {
  RUNTIME(cudaMalloc, &bounce_, large_size);
  // It is a blocking stream, so it is ordered with the synchronous calls.
  RUNTIME(cudaStreamCreate, &stream_);
  for (const size_t size : {small_size, large_size, dedicated_size}) {
    references_[size] = reference_block(kind, size);
    ours_[size] = our_block(kind, size);
  }
  std::mt19937_64 random;
  for (char *bytes : {initial_.block, initial_.device, initial_.other})
    std::generate_n(reinterpret_cast<uint64_t *>(bytes), large_size / 8, std::ref(random));
}

Comparison::Outcome Comparison::make(const Call &call, const Span &span, const Block &block, Contents &after) {
  Operands x{block.start + span.offset, device_, other_, span.size, stream_, ""};
  const Guards guards(block, span);
  const Sample sample(span.size);
  sample.write_by_gpu(x.device, initial_.device);
  sample.write_by_cpu(x.block, initial_.block);
  sample.write_by_cpu(x.other, initial_.other);
  RUNTIME(cudaStreamSynchronize, nullptr);

  Outcome outcome;
  try {
    call.make(x);
  } catch (const Refusal &refusal) {
    outcome.refusal = refusal;
  }

  sample.read_by_gpu(after.device, x.device);
  // The CPU would take too long to read write-combined memory.
  if (is_write_combined_) {
    sample.read_by_gpu(bounce_, x.block);
    RUNTIME(cudaMemcpyAsync, after.block, bounce_, sample.bytes(), cudaMemcpyDeviceToHost, nullptr);
  }
  RUNTIME(cudaStreamSynchronize, nullptr);
  if (!is_write_combined_) sample.read_by_cpu(after.block, x.block);
  sample.read_by_cpu(after.other, x.other);
  outcome.answers = x.answers;
  outcome.neighbours_are_intact = guards.are_intact();
  return outcome;
}

Finding Comparison::compare(const Call &call, const Span &span) {
  const size_t size = Sample(span.size).bytes();
  const Outcome expected = make(call, span, references_[span.block_size], expected_);
  const Outcome found = make(call, span, ours_[span.block_size], found_);

  if (!expected.neighbours_are_intact) return {Verdict::invalid, "it overruns cudaHostAlloc's memory"};
  if (!found.neighbours_are_intact) return {Verdict::different, "bytes outside the span changed"};
  if (expected.refusal.code != 0) {
    const std::string ours = found.refusal.code == expected.refusal.code ? "the same" : describe(found.refusal);
    return {call.support == Support::optional ? Verdict::unsupported : Verdict::invalid,
            "cudaHostAlloc's memory gives " + describe(expected.refusal) + ", and ours " + ours};
  }
  if (call.support == Support::required && expected.answers.empty() && !expected_.difference(initial_, size))
    return {Verdict::invalid, "it does nothing on cudaHostAlloc's memory"};
  if (found.refusal.code != 0) return {Verdict::different, "error " + describe(found.refusal)};
  if (found.answers != expected.answers) return {Verdict::different, found.answers + ", not " + expected.answers};
  if (const char *buffer = found_.difference(expected_, size))
    return {Verdict::different, std::string("wrong bytes in ") + buffer};
  return {Verdict::same, ""};
}
