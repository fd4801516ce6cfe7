// Textures over linear memory, and tensor maps, each used by a kernel.
#include "kernels.hpp"

namespace {

// Both store the texel at (column, row) to `to`.
constexpr char texture_kernels[] = R"(
  .version 7.0
  .target sm_75
  .address_size 64

  .visible .entry fetch_1d(.param .u64 to, .param .u64 texture, .param .u32 column, .param .u32 row) {
    .reg .u64 target, handle;
    .reg .u32 across, red, green, blue, alpha;
    ld.param.u64 target, [to];
    ld.param.u64 handle, [texture];
    ld.param.u32 across, [column];
    tex.1d.v4.u32.s32 {red, green, blue, alpha}, [handle, {across}];
    st.u32 [target], red;
    ret;
  }

  .visible .entry fetch_2d(.param .u64 to, .param .u64 texture, .param .u32 column, .param .u32 row) {
    .reg .u64 target, handle;
    .reg .u32 across, down, red, green, blue, alpha;
    ld.param.u64 target, [to];
    ld.param.u64 handle, [texture];
    ld.param.u32 across, [column];
    ld.param.u32 down, [row];
    tex.2d.v4.u32.s32 {red, green, blue, alpha}, [handle, {across, down}];
    st.u32 [target], red;
    ret;
  })";

// Stores a tile of 16 bytes at `offset` of a 1D tensor.
constexpr char tensor_kernel[] = R"(
  .version 8.0
  .target sm_90
  .address_size 64

  .visible .entry store_tile(.param .align 64 .b8 map[128], .param .u32 offset) {
    .shared .align 128 .b8 tile[16];
    .reg .u64 descriptor;
    .reg .u32 at;
    ld.param.u32 at, [offset];
    mov.u64 descriptor, map;
    cvta.param.u64 descriptor, descriptor;
    st.shared.u64 [tile], 0x0123456789ABCDEF;
    st.shared.u64 [tile+8], 0x7EDCBA9876543210;
    fence.proxy.async;
    cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [descriptor, {at}], [tile];
    cp.async.bulk.commit_group;
    cp.async.bulk.wait_group 0;
    ret;
  })";

constexpr size_t texture_pitch = 4 * KiB;

void fetch_last_texel(Operands &x, CUtexObject texture, bool is_2d) {
  static const CUfunction fetch[] = {load_kernel(texture_kernels, "fetch_1d"),
                                     load_kernel(texture_kernels, "fetch_2d")};
  const Finally destroy([&] { cudaDestroyTextureObject(texture); });
  uint32_t column = (is_2d ? texture_pitch : x.size) / 4 - 1, row = x.size / texture_pitch - 1;
  void *arguments[] = {&x.device, &texture, &column, &row};
  DRIVER(cuLaunchKernel, fetch[is_2d], 1, 1, 1, 1, 1, 1, 0, x.stream, arguments, nullptr);
  RUNTIME(cudaStreamSynchronize, x.stream);
}

template <bool is_2d> void runtime_texture(Operands &x) {
  const cudaChannelFormatDesc words = {32, 0, 0, 0, cudaChannelFormatKindUnsigned};
  cudaResourceDesc resource{};
  resource.resType = is_2d ? cudaResourceTypePitch2D : cudaResourceTypeLinear;
  if (is_2d)
    resource.res.pitch2D = {x.block, words, texture_pitch / 4, x.size / texture_pitch, texture_pitch};
  else
    resource.res.linear = {x.block, words, x.size};
  cudaTextureObject_t texture = 0;
  RUNTIME(cudaCreateTextureObject, &texture, &resource, address_of(cudaTextureDesc{}), nullptr);
  fetch_last_texel(x, texture, is_2d);
}

template <bool is_2d> void driver_texture(Operands &x) {
  const CUarray_format words = CU_AD_FORMAT_UNSIGNED_INT32;
  CUDA_RESOURCE_DESC resource{};
  resource.resType = is_2d ? CU_RESOURCE_TYPE_PITCH2D : CU_RESOURCE_TYPE_LINEAR;
  if (is_2d)
    resource.res.pitch2D = {address(x.block), words, 1, texture_pitch / 4, x.size / texture_pitch, texture_pitch};
  else
    resource.res.linear = {address(x.block), words, 1, x.size};
  CUDA_TEXTURE_DESC sampling{};
  sampling.flags = CU_TRSF_READ_AS_INTEGER;
  CUtexObject texture = 0;
  DRIVER(cuTexObjectCreate, &texture, &resource, &sampling, nullptr);
  fetch_last_texel(x, texture, is_2d);
}

CUtensorMap tiled_map(char *bytes, cuuint64_t size) {
  const cuuint32_t tile = 16, step = 1;
  CUtensorMap map;
  DRIVER(cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 1, bytes, &size, &size, &tile, &step,
         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

void store_last_tile(Operands &x, CUtensorMap &map) {
  static const CUfunction kernel = load_kernel(tensor_kernel, "store_tile");
  uint32_t offset = x.size - 16;
  void *arguments[] = {&map, &offset};
  DRIVER(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, x.stream, arguments, nullptr);
}

void encode_tiled(Operands &x) {
  CUtensorMap map = tiled_map(x.block, x.size);
  store_last_tile(x, map);
}

void replace_address(Operands &x) {
  CUtensorMap map = tiled_map(x.device, x.size);
  DRIVER(cuTensorMapReplaceAddress, &map, x.block);
  store_last_tile(x, map);
}

void encode_im2col(Operands &x) {
  const cuuint64_t sizes[] = {16, 4, x.size / 64}, strides[] = {16, 64};
  const cuuint32_t steps[] = {1, 1, 1};
  const int corner = 0;
  CUtensorMap map;
  DRIVER(cuTensorMapEncodeIm2col, &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, x.block, sizes, strides, &corner, &corner, 16,
         4, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

} // namespace

void add_textures(Calls &calls) {
  // A texture starts at a multiple of 512 bytes, which the range inside a small block does not. Tensor maps need
  // Hopper.
  const Calls table = {
      {"cudaCreateTextureObject, linear", runtime_texture<false>, Support::required, large_size, small_size},
      {"cudaCreateTextureObject, pitched", runtime_texture<true>, Support::required, large_size, 4 * KiB},
      {"cuTexObjectCreate, linear", driver_texture<false>, Support::required, large_size, small_size},
      {"cuTexObjectCreate, pitched", driver_texture<true>, Support::required, large_size, 4 * KiB},
      {"cuTensorMapEncodeTiled", encode_tiled, Support::optional},
      {"cuTensorMapReplaceAddress", replace_address, Support::optional},
      {"cuTensorMapEncodeIm2col", encode_im2col, Support::optional},
  };
  calls.insert(calls.end(), table.begin(), table.end());
}
