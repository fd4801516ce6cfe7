// What CUDA says of a pointer.
//
// Addresses are compared as distances from the pointer. A range is compared only on whether it holds all of the bytes
// in question: ours is the whole region, and cudaHostAlloc too cuts small allocations from a larger mapping. An id is
// compared on whether the first and the last byte share it. Neighbouring blocks share it as well.
#include "calls.hpp"

#include <unistd.h>

namespace {

long long distance(const Operands &x, CUdeviceptr found) { return found - address(x.block); }

void answer_range(Operands &x, CUdeviceptr start, size_t size) {
  x.answer("holds the first byte", start <= address(x.block) && address(x.block) < start + size);
  x.answer("holds the last byte", address(x.block + x.size) <= start + size);
}

void runtime_device_pointer(Operands &x) {
  void *found = nullptr;
  RUNTIME(cudaHostGetDevicePointer, &found, x.block, 0);
  x.answer("distance", distance(x, address(found)));
}

void driver_device_pointer(Operands &x) {
  CUdeviceptr found = 0;
  DRIVER(cuMemHostGetDevicePointer, &found, x.block, 0);
  x.answer("distance", distance(x, found));
}

void runtime_flags(Operands &x) {
  unsigned flags = 0;
  RUNTIME(cudaHostGetFlags, &flags, x.block);
  x.answer("flags", flags);
}

void driver_flags(Operands &x) {
  unsigned flags = 0;
  DRIVER(cuMemHostGetFlags, &flags, x.block);
  x.answer("flags", flags);
}

void runtime_attributes(Operands &x) {
  cudaPointerAttributes found{};
  RUNTIME(cudaPointerGetAttributes, &found, x.block);
  x.answer("type", found.type);
  x.answer("device", found.device);
  x.answer("distance on the device", distance(x, address(found.devicePointer)));
  x.answer("distance on the host", distance(x, address(found.hostPointer)));
}

void address_range(Operands &x) {
  CUdeviceptr start = 0;
  size_t size = 0;
  DRIVER(cuMemGetAddressRange, &start, &size, address(x.block));
  answer_range(x, start, size);
}

void set_synchronous(Operands &x) {
  unsigned before = 0, wanted = 1, after = 0;
  DRIVER(cuPointerGetAttribute, &before, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address(x.block));
  DRIVER(cuPointerSetAttribute, &wanted, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address(x.block));
  DRIVER(cuPointerGetAttribute, &after, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address(x.block));
  DRIVER(cuPointerSetAttribute, &before, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address(x.block));
  x.answer("value", after);
}

void export_dma_buf(Operands &x) {
  int descriptor = -1;
  DRIVER(cuMemGetHandleForAddressRange, &descriptor, address(x.block), x.size, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
  x.answer("close", close(descriptor));
}

// Both read an attribute of any width.
using Reader = uint64_t (*)(CUpointer_attribute, const char *);

uint64_t read_attribute(CUpointer_attribute attribute, const char *pointer) {
  uint64_t value[2] = {};
  DRIVER(cuPointerGetAttribute, value, attribute, address(pointer));
  return value[0];
}

uint64_t read_attribute_list(CUpointer_attribute attribute, const char *pointer) {
  uint64_t value[2] = {};
  void *values[] = {value};
  DRIVER(cuPointerGetAttributes, 1, &attribute, values, address(pointer));
  return value[0];
}

enum class Meaning { number, context, pointer, id, range, mapping };

struct Attribute {
  const char *name;
  CUpointer_attribute attribute;
  Meaning meaning;
  Support support = Support::required;
};

void answer_attribute(Operands &x, const Attribute &row, Reader read) {
  const uint64_t value = read(row.attribute, x.block);
  switch (row.meaning) {
  case Meaning::number:
    return x.answer("value", value);
  case Meaning::context:
    return x.answer("is the current context", value == address(current_context()));
  case Meaning::pointer:
    return x.answer("distance", distance(x, value));
  case Meaning::id:
    return x.answer("is the last byte's too", value == read(row.attribute, x.block + x.size - 1));
  case Meaning::range:
    return answer_range(x, value, read(CU_POINTER_ATTRIBUTE_RANGE_SIZE, x.block));
  case Meaning::mapping:
    return answer_range(x, value, read(CU_POINTER_ATTRIBUTE_MAPPING_SIZE, x.block));
  }
}

#define ATTRIBUTE(name) #name, CU_POINTER_ATTRIBUTE_##name

const Attribute pointer_attributes[] = {
    {ATTRIBUTE(CONTEXT), Meaning::context},
    {ATTRIBUTE(MEMORY_TYPE), Meaning::number},
    {ATTRIBUTE(DEVICE_POINTER), Meaning::pointer},
    {ATTRIBUTE(HOST_POINTER), Meaning::pointer},
    {ATTRIBUTE(P2P_TOKENS), Meaning::id, Support::optional},
    {ATTRIBUTE(SYNC_MEMOPS), Meaning::number},
    {ATTRIBUTE(BUFFER_ID), Meaning::id},
    {ATTRIBUTE(IS_MANAGED), Meaning::number},
    {ATTRIBUTE(DEVICE_ORDINAL), Meaning::number},
    {ATTRIBUTE(IS_LEGACY_CUDA_IPC_CAPABLE), Meaning::number},
    {ATTRIBUTE(RANGE_START_ADDR), Meaning::range},
    {ATTRIBUTE(MAPPED), Meaning::number},
    {ATTRIBUTE(ALLOWED_HANDLE_TYPES), Meaning::number},
    {ATTRIBUTE(IS_GPU_DIRECT_RDMA_CAPABLE), Meaning::number},
    {ATTRIBUTE(ACCESS_FLAGS), Meaning::number},
    {ATTRIBUTE(MEMPOOL_HANDLE), Meaning::number},
    {ATTRIBUTE(MAPPING_BASE_ADDR), Meaning::mapping},
    {ATTRIBUTE(MEMORY_BLOCK_ID), Meaning::id},
    {ATTRIBUTE(IS_HW_DECOMPRESS_CAPABLE), Meaning::number},
};

} // namespace

void add_queries(Calls &calls) {
  const Calls table = {
      {"cudaHostGetDevicePointer", runtime_device_pointer},
      {"cuMemHostGetDevicePointer", driver_device_pointer},
      {"cudaHostGetFlags", runtime_flags},
      {"cuMemHostGetFlags", driver_flags},
      {"cudaPointerGetAttributes", runtime_attributes},
      {"cuMemGetAddressRange", address_range},
      {"cuPointerSetAttribute", set_synchronous},
      {"cuMemGetHandleForAddressRange", export_dma_buf, Support::optional},
      {ROW(RUNTIME, cudaIpcGetMemHandle, address_of(cudaIpcMemHandle_t{}), x.block), Support::optional},
      {ROW(DRIVER, cuIpcGetMemHandle, address_of(CUipcMemHandle{}), address(x.block)), Support::optional},
  };
  calls.insert(calls.end(), table.begin(), table.end());

  const std::pair<std::string, Reader> readers[] = {{"cuPointerGetAttribute of ", read_attribute},
                                                    {"cuPointerGetAttributes of ", read_attribute_list}};
  for (const auto &reader : readers) {
    for (const Attribute &row : pointer_attributes) {
      const auto make = [row, read = reader.second](Operands &x) { answer_attribute(x, row, read); };
      calls.push_back({reader.first + row.name, make, row.support});
    }
  }
}
