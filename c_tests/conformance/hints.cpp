// Advice, prefetches, attachment and cache policy. Whether pinned memory takes them depends on the machine.
#include "calls.hpp"

namespace {

constexpr cudaMemLocation runtime_gpu = {cudaMemLocationTypeDevice, 0};
constexpr CUmemLocation driver_gpu = {CU_MEM_LOCATION_TYPE_DEVICE, 0};

// Lists of one range, for the batch calls.
void **runtime_list(Operands &x) { return reinterpret_cast<void **>(&x.block); }
CUdeviceptr *driver_list(Operands &x) { return reinterpret_cast<CUdeviceptr *>(&x.block); }

void set_access_policy(Operands &x) {
  cudaStreamAttrValue policy{};
  policy.accessPolicyWindow = {x.block, x.size, 1, cudaAccessPropertyStreaming, cudaAccessPropertyStreaming};
  RUNTIME(cudaStreamSetAttribute, x.stream, cudaStreamAttributeAccessPolicyWindow, &policy);
  policy.accessPolicyWindow.num_bytes = 0;
  RUNTIME(cudaStreamSetAttribute, x.stream, cudaStreamAttributeAccessPolicyWindow, &policy);
}

} // namespace

void add_hints(Calls &calls) {
  Calls table = {
      {ROW(RUNTIME, cudaMemAdvise, x.block, x.size, cudaMemAdviseSetAccessedBy, runtime_gpu)},
      {ROW(RUNTIME, cudaMemPrefetchAsync, x.block, x.size, runtime_gpu, 0, x.stream)},
      {ROW(RUNTIME, cudaMemPrefetchBatchAsync, runtime_list(x), &x.size, 1, address_of(cudaMemLocation(runtime_gpu)),
           address_of(size_t(0)), 1, 0, x.stream)},
      {ROW(RUNTIME, cudaMemRangeGetAttribute, address_of(0), 4, cudaMemRangeAttributeReadMostly, x.block, x.size)},
      {ROW(RUNTIME, cudaMemRangeGetAttributes, address_of<void *>(address_of(0)), address_of(size_t(4)),
           address_of(cudaMemRangeAttributeReadMostly), 1, x.block, x.size)},
      {ROW(RUNTIME, cudaStreamAttachMemAsync, x.stream, x.block, x.size, cudaMemAttachGlobal)},
      {"cudaStreamSetAttribute of an access policy window", set_access_policy},
      {ROW(DRIVER, cuMemAdvise, address(x.block), x.size, CU_MEM_ADVISE_SET_ACCESSED_BY, driver_gpu)},
      {ROW(DRIVER, cuMemPrefetchAsync, address(x.block), x.size, driver_gpu, 0, x.stream)},
      {ROW(DRIVER, cuMemPrefetchBatchAsync, driver_list(x), &x.size, 1, address_of(CUmemLocation(driver_gpu)),
           address_of(size_t(0)), 1, 0, x.stream)},
      {ROW(DRIVER, cuMemRangeGetAttribute, address_of(0), 4, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, address(x.block),
           x.size)},
      {ROW(DRIVER, cuMemRangeGetAttributes, address_of<void *>(address_of(0)), address_of(size_t(4)),
           address_of(CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY), 1, address(x.block), x.size)},
      {ROW(DRIVER, cuStreamAttachMemAsync, x.stream, address(x.block), x.size, CU_MEM_ATTACH_GLOBAL)},
  };
  for (Call &call : table) call.support = Support::optional;
  calls.insert(calls.end(), table.begin(), table.end());
}
