// Copies to and from CUDA arrays.
#include "transfer.hpp"

namespace {

// A transfer with an array in place of the GPU's buffer. A 1D array has one row.
struct ArrayTransfer : Transfer {
  cudaArray_t array;
  size_t row, height;

  CUarray handle() const { return reinterpret_cast<CUarray>(array); }

  cudaMemcpy3DParms runtime_parameters() const {
    cudaMemcpy3DParms parameters{};
    if (kind == cudaMemcpyHostToDevice) {
      parameters.srcPtr = {from, row, row, height};
      parameters.dstArray = array;
    } else {
      parameters.srcArray = array;
      parameters.dstPtr = {to, row, row, height};
    }
    parameters.extent = {row, height, 1};
    parameters.kind = kind;
    return parameters;
  }

  CUDA_MEMCPY2D driver_parameters() const {
    CUDA_MEMCPY2D parameters = driver_2d();
    (kind == cudaMemcpyHostToDevice ? parameters.dstMemoryType : parameters.srcMemoryType) = CU_MEMORYTYPE_ARRAY;
    parameters.srcArray = parameters.dstArray = handle();
    return parameters;
  }
};

struct ArrayCall {
  const char *name;
  void (*make)(const ArrayTransfer &);
  Directions directions;
  int dimensions = 2;
};

// The array starts with the bytes of the GPU's buffer, which then gets the array's.
void make_with_array(const ArrayCall &call, const Transfer &transfer) {
  const bool is_flat = call.dimensions == 1;
  ArrayTransfer x{transfer, nullptr, transfer.pitch(), is_flat ? 1 : transfer.rows()};
  char *device = x.kind == cudaMemcpyHostToDevice ? x.to : x.from;
  const cudaChannelFormatDesc bytes = {8, 0, 0, 0, cudaChannelFormatKindUnsigned};
  RUNTIME(cudaMallocArray, &x.array, &bytes, x.row, is_flat ? 0 : x.height, 0);
  const Finally free_array([&] { cudaFreeArray(x.array); });
  RUNTIME(cudaMemcpy2DToArray, x.array, 0, 0, device, x.row, x.row, x.height, cudaMemcpyDeviceToDevice);
  call.make(x);
  RUNTIME(cudaMemcpy2DFromArray, device, x.row, x.array, 0, 0, x.row, x.height, cudaMemcpyDeviceToDevice);
  RUNTIME(cudaStreamSynchronize, nullptr);
}

} // namespace

void add_arrays(Calls &calls) {
  const ArrayCall table[] = {
      {ROW(RUNTIME, cudaMemcpyToArray, x.array, 0, 0, x.from, x.size, x.kind), uploads},
      {ROW(RUNTIME, cudaMemcpyToArrayAsync, x.array, 0, 0, x.from, x.size, x.kind, x.stream), uploads},
      {ROW(RUNTIME, cudaMemcpyFromArray, x.to, x.array, 0, 0, x.size, x.kind), downloads},
      {ROW(RUNTIME, cudaMemcpyFromArrayAsync, x.to, x.array, 0, 0, x.size, x.kind, x.stream), downloads},
      {ROW(RUNTIME, cudaMemcpy2DToArray, x.array, 0, 0, x.from, x.row, x.width(), x.height, x.kind), uploads},
      {ROW(RUNTIME, cudaMemcpy2DToArrayAsync, x.array, 0, 0, x.from, x.row, x.width(), x.height, x.kind, x.stream),
       uploads},
      {ROW(RUNTIME, cudaMemcpy2DFromArray, x.to, x.row, x.array, 0, 0, x.width(), x.height, x.kind), downloads},
      {ROW(RUNTIME, cudaMemcpy2DFromArrayAsync, x.to, x.row, x.array, 0, 0, x.width(), x.height, x.kind, x.stream),
       downloads},
      {ROW(RUNTIME, cudaMemcpy3DAsync, address_of(x.runtime_parameters()), x.stream), both_ways},
      {ROW(DRIVER, cuMemcpy2DAsync, address_of(x.driver_parameters()), x.stream), both_ways},
      {ROW(DRIVER, cuMemcpyHtoA, x.handle(), 0, x.from, x.row), uploads, 1},
      {ROW(DRIVER, cuMemcpyHtoAAsync, x.handle(), 0, x.from, x.row, x.stream), uploads, 1},
      {ROW(DRIVER, cuMemcpyDtoA, x.handle(), 0, address(x.from), x.row), uploads, 1},
      {ROW(DRIVER, cuMemcpyAtoH, x.to, x.handle(), 0, x.row), downloads, 1},
      {ROW(DRIVER, cuMemcpyAtoHAsync, x.to, x.handle(), 0, x.row, x.stream), downloads, 1},
      {ROW(DRIVER, cuMemcpyAtoD, address(x.to), x.handle(), 0, x.row), downloads, 1},
  };
  for (const ArrayCall &call : table) {
    const auto make = [call](const Transfer &x) { make_with_array(call, x); };
    add_transfers(calls, {{call.name + std::string(" with an array"), make, call.directions}});
  }
}
