// A stream's writes of a word, and its waits for one.
#include "calls.hpp"

#include <chrono>
#include <thread>

namespace {

constexpr uint64_t signal_value = 0x0123456789ABCDEF;

CUdeviceptr last_word(const Operands &x) { return address(x.block + x.size - 8); }

// Checks that the queued wait holds the stream until the CPU writes the word.
void release_wait(Operands &x) {
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  x.answer("status before the write", cudaStreamQuery(x.stream));
  __atomic_store_n(reinterpret_cast<uint64_t *>(last_word(x)), signal_value, __ATOMIC_SEQ_CST);
}

void wait_for_32_bits(Operands &x) {
  DRIVER(cuStreamWaitValue32, x.stream, last_word(x), uint32_t(signal_value), CU_STREAM_WAIT_VALUE_EQ);
  release_wait(x);
}

void wait_for_64_bits(Operands &x) {
  DRIVER(cuStreamWaitValue64, x.stream, last_word(x), signal_value, CU_STREAM_WAIT_VALUE_EQ);
  release_wait(x);
}

void wait_and_write(Operands &x) {
  CUstreamBatchMemOpParams steps[2] = {};
  steps[0].operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
  steps[0].waitValue.address = last_word(x);
  steps[0].waitValue.value64 = signal_value;
  steps[0].waitValue.flags = CU_STREAM_WAIT_VALUE_EQ;
  steps[1].operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
  steps[1].writeValue.address = address(x.block);
  steps[1].writeValue.value = 7;
  DRIVER(cuStreamBatchMemOp, x.stream, 2, steps, 0);
  release_wait(x);
}

} // namespace

void add_stream_operations(Calls &calls) {
  const Calls table = {
      {ROW(DRIVER, cuStreamWriteValue32, x.stream, last_word(x), 7, 0)},
      {ROW(DRIVER, cuStreamWriteValue64, x.stream, last_word(x), signal_value, 0)},
      {"cuStreamWaitValue32", wait_for_32_bits},
      {"cuStreamWaitValue64", wait_for_64_bits},
      {"cuStreamBatchMemOp", wait_and_write},
  };
  calls.insert(calls.end(), table.begin(), table.end());
}
