// Memsets of every element size and shape.
#include "transfer.hpp"

void add_memsets(Calls &calls) {
  constexpr uint8_t byte = 0x5A;
  constexpr uint16_t half = 0x5A6B;
  constexpr uint32_t word = 0x5A6B7C8D;
  std::vector<TransferCall> table = {
      {ROW(RUNTIME, cudaMemset, x.to, byte, x.size)},
      {ROW(RUNTIME, cudaMemsetAsync, x.to, byte, x.size, x.stream)},
      {ROW(RUNTIME, cudaMemset2D, x.to, x.pitch(), byte, x.width(), x.rows())},
      {ROW(RUNTIME, cudaMemset2DAsync, x.to, x.pitch(), byte, x.width(), x.rows(), x.stream)},
      {ROW(RUNTIME, cudaMemset3D, x.pitched(x.to, Shape::strided), byte, x.extent(Shape::strided))},
      {ROW(RUNTIME, cudaMemset3DAsync, x.pitched(x.to, Shape::strided), byte, x.extent(Shape::strided), x.stream)},
      {ROW(DRIVER, cuMemsetD8, address(x.to), byte, x.size)},
      {ROW(DRIVER, cuMemsetD16, address(x.to), half, x.size / 2)},
      {ROW(DRIVER, cuMemsetD32, address(x.to), word, x.size / 4)},
      {ROW(DRIVER, cuMemsetD8Async, address(x.to), byte, x.size, x.stream)},
      {ROW(DRIVER, cuMemsetD16Async, address(x.to), half, x.size / 2, x.stream)},
      {ROW(DRIVER, cuMemsetD32Async, address(x.to), word, x.size / 4, x.stream)},
      {ROW(DRIVER, cuMemsetD2D8, address(x.to), x.pitch(), byte, x.width(), x.rows())},
      {ROW(DRIVER, cuMemsetD2D16, address(x.to), x.pitch(), half, x.width() / 2, x.rows())},
      {ROW(DRIVER, cuMemsetD2D32, address(x.to), x.pitch(), word, x.width() / 4, x.rows())},
      {ROW(DRIVER, cuMemsetD2D8Async, address(x.to), x.pitch(), byte, x.width(), x.rows(), x.stream)},
      {ROW(DRIVER, cuMemsetD2D16Async, address(x.to), x.pitch(), half, x.width() / 2, x.rows(), x.stream)},
      {ROW(DRIVER, cuMemsetD2D32Async, address(x.to), x.pitch(), word, x.width() / 4, x.rows(), x.stream)},
  };
  for (TransferCall &row : table) row.directions = downloads;
  add_transfers(calls, table);
}
