// Copies between linear memory: 1D, 2D, 3D, peer, batch and symbol.
#include "symbol.hpp"
#include "transfer.hpp"

namespace {

cudaMemcpy3DPeerParms runtime_peer(const Transfer &x) {
  const cudaMemcpy3DParms plain = x.runtime_3d(Shape::strided);
  return {nullptr, {}, plain.srcPtr, 0, nullptr, {}, plain.dstPtr, 0, plain.extent};
}

CUDA_MEMCPY3D_PEER driver_peer(const Transfer &x) {
  auto parameters = x.driver_3d<CUDA_MEMCPY3D_PEER>(Shape::strided);
  parameters.srcContext = parameters.dstContext = current_context();
  return parameters;
}

// A batch copies the first quarter and the second half.
void runtime_batch(const Transfer &x) {
  void *to[] = {x.to, x.to + x.size / 2}, *from[] = {x.from, x.from + x.size / 2};
  size_t sizes[] = {x.size / 4, x.size / 2}, first = 0;
  cudaMemcpyAttributes attributes{};
  attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  RUNTIME(cudaMemcpyBatchAsync, to, from, sizes, 2, &attributes, &first, 1, x.stream);
}

void driver_batch(const Transfer &x) {
  CUdeviceptr to[] = {address(x.to), address(x.to + x.size / 2)};
  CUdeviceptr from[] = {address(x.from), address(x.from + x.size / 2)};
  size_t sizes[] = {x.size / 4, x.size / 2}, first = 0;
  CUmemcpyAttributes attributes{};
  attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  DRIVER(cuMemcpyBatchAsync, to, from, sizes, 2, &attributes, &first, 1, x.stream);
}

void runtime_3d_batch(const Transfer &x) {
  cudaMemcpy3DBatchOp copy{};
  copy.extent = x.extent(Shape::strided);
  copy.src.type = copy.dst.type = cudaMemcpyOperandTypePointer;
  copy.src.op.ptr = {x.from, x.pitch(), copy.extent.height, {}};
  copy.dst.op.ptr = {x.to, x.pitch(), copy.extent.height, {}};
  copy.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  RUNTIME(cudaMemcpy3DBatchAsync, 1, &copy, 0, x.stream);
}

void driver_3d_batch(const Transfer &x) {
  const cudaExtent extent = x.extent(Shape::strided);
  CUDA_MEMCPY3D_BATCH_OP copy{};
  copy.extent = {extent.width, extent.height, extent.depth};
  copy.src.type = copy.dst.type = CU_MEMCPY_OPERAND_TYPE_POINTER;
  copy.src.op.ptr = {address(x.from), x.pitch(), extent.height, {}};
  copy.dst.op.ptr = {address(x.to), x.pitch(), extent.height, {}};
  copy.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  DRIVER(cuMemcpy3DBatchAsync, 1, &copy, 0, x.stream);
}

void copy_by_default_kind(const Transfer &x) {
  RUNTIME(cudaMemcpyAsync, x.to, x.from, x.size, cudaMemcpyDefault, x.stream);
}

void copy_odd_bytes(const Transfer &x) { RUNTIME(cudaMemcpyAsync, x.to + 1, x.from + 1, x.size - 4, x.kind, x.stream); }

} // namespace

void add_copies(Calls &calls) {
  // CUDA documents peer copies only for GPU memory.
  const std::vector<TransferCall> table = {
      {ROW(RUNTIME, cudaMemcpy, x.to, x.from, x.size, x.kind)},
      {ROW(RUNTIME, cudaMemcpyAsync, x.to, x.from, x.size, x.kind, x.stream)},
      {"cudaMemcpyAsync with cudaMemcpyDefault", copy_by_default_kind},
      {"cudaMemcpyAsync at an odd address", copy_odd_bytes},
      {ROW(RUNTIME, cudaMemcpy2D, x.to, x.pitch(), x.from, x.pitch(), x.width(), x.rows(), x.kind)},
      {ROW(RUNTIME, cudaMemcpy2DAsync, x.to, x.pitch(), x.from, x.pitch(), x.width(), x.rows(), x.kind, x.stream)},
      {ROW(RUNTIME, cudaMemcpy3D, address_of(x.runtime_3d(Shape::strided)))},
      {ROW(RUNTIME, cudaMemcpy3DAsync, address_of(x.runtime_3d(Shape::strided)), x.stream)},
      {ROW(RUNTIME, cudaMemcpyPeer, x.to, 0, x.from, 0, x.size), both_ways, Support::optional},
      {ROW(RUNTIME, cudaMemcpyPeerAsync, x.to, 0, x.from, 0, x.size, x.stream), both_ways, Support::optional},
      {ROW(RUNTIME, cudaMemcpy3DPeer, address_of(runtime_peer(x))), both_ways, Support::optional},
      {ROW(RUNTIME, cudaMemcpy3DPeerAsync, address_of(runtime_peer(x)), x.stream), both_ways, Support::optional},
      {"cudaMemcpyBatchAsync", runtime_batch},
      {"cudaMemcpy3DBatchAsync", runtime_3d_batch},
      {ROW(RUNTIME, cudaMemcpyToSymbol, device_symbol, x.from, x.size, 0, x.kind), uploads},
      {ROW(RUNTIME, cudaMemcpyToSymbolAsync, device_symbol, x.from, x.size, 0, x.kind, x.stream), uploads},
      {ROW(RUNTIME, cudaMemcpyFromSymbol, x.to, device_symbol, x.size, 0, x.kind), downloads},
      {ROW(RUNTIME, cudaMemcpyFromSymbolAsync, x.to, device_symbol, x.size, 0, x.kind, x.stream), downloads},

      {ROW(DRIVER, cuMemcpy, address(x.to), address(x.from), x.size)},
      {ROW(DRIVER, cuMemcpyAsync, address(x.to), address(x.from), x.size, x.stream)},
      {ROW(DRIVER, cuMemcpyHtoD, address(x.to), x.from, x.size), uploads},
      {ROW(DRIVER, cuMemcpyHtoDAsync, address(x.to), x.from, x.size, x.stream), uploads},
      {ROW(DRIVER, cuMemcpyDtoH, x.to, address(x.from), x.size), downloads},
      {ROW(DRIVER, cuMemcpyDtoHAsync, x.to, address(x.from), x.size, x.stream), downloads},
      {ROW(DRIVER, cuMemcpyDtoD, address(x.to), address(x.from), x.size)},
      {ROW(DRIVER, cuMemcpyDtoDAsync, address(x.to), address(x.from), x.size, x.stream)},
      {ROW(DRIVER, cuMemcpy2D, address_of(x.driver_2d()))},
      {ROW(DRIVER, cuMemcpy2DUnaligned, address_of(x.driver_2d()))},
      {ROW(DRIVER, cuMemcpy2DAsync, address_of(x.driver_2d()), x.stream)},
      {ROW(DRIVER, cuMemcpy3D, address_of(x.driver_3d(Shape::strided)))},
      {ROW(DRIVER, cuMemcpy3DAsync, address_of(x.driver_3d(Shape::strided)), x.stream)},
      {ROW(DRIVER, cuMemcpyPeer, address(x.to), current_context(), address(x.from), current_context(), x.size),
       both_ways, Support::optional},
      {ROW(DRIVER, cuMemcpyPeerAsync, address(x.to), current_context(), address(x.from), current_context(), x.size,
           x.stream),
       both_ways, Support::optional},
      {ROW(DRIVER, cuMemcpy3DPeer, address_of(driver_peer(x))), both_ways, Support::optional},
      {ROW(DRIVER, cuMemcpy3DPeerAsync, address_of(driver_peer(x)), x.stream), both_ways, Support::optional},
      {"cuMemcpyBatchAsync", driver_batch},
      {"cuMemcpy3DBatchAsync", driver_3d_batch},
  };
  add_transfers(calls, table);
}
