// A copy or a memset in each direction and shape, and the structs in which CUDA takes it.
#pragma once

#include "calls.hpp"

enum Direction { upload, download, to_host, from_host, within_block };
using Directions = std::vector<Direction>;

inline const Directions uploads = {upload}, downloads = {download}, both_ways = {upload, download},
                        all_ways = {upload, download, to_host, from_host, within_block};

// Every byte, or two planes of rows with gaps between them.
enum class Shape { linear, strided };

struct Transfer {
  Transfer(const Operands &operands, Direction direction);

  char *to, *from;
  size_t size;
  cudaMemcpyKind kind;
  cudaStream_t stream;

  // The strided shape, as rows.
  size_t pitch() const { return std::min(size / 4, 4 * KiB); }
  size_t width() const { return pitch() / 2; }
  size_t rows() const { return size / pitch(); }

  cudaExtent extent(Shape shape) const;
  cudaPitchedPtr pitched(char *pointer, Shape shape) const;
  cudaMemcpy3DParms runtime_3d(Shape shape) const;
  CUDA_MEMCPY2D driver_2d() const;

  // For CUDA_MEMCPY3D and CUDA_MEMCPY3D_PEER.
  template <class Parameters = CUDA_MEMCPY3D> Parameters driver_3d(Shape shape) const {
    auto parameters = driver_ends<Parameters>();
    parameters.srcPitch = parameters.dstPitch = pitched(to, shape).pitch;
    parameters.WidthInBytes = extent(shape).width;
    parameters.Height = parameters.srcHeight = parameters.dstHeight = extent(shape).height;
    parameters.Depth = extent(shape).depth;
    return parameters;
  }

private:
  template <class Parameters> Parameters driver_ends() const {
    Parameters parameters{};
    parameters.srcMemoryType = kind == cudaMemcpyDeviceToHost ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    parameters.dstMemoryType = kind == cudaMemcpyHostToDevice ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    parameters.srcHost = from;
    parameters.dstHost = to;
    parameters.srcDevice = address(from);
    parameters.dstDevice = address(to);
    return parameters;
  }
};

struct TransferCall {
  std::string name;
  std::function<void(const Transfer &)> make;
  Directions directions = all_ways;
  Support support = Support::required;
  size_t max_size = dedicated_size;
};

const char *name_of(Direction direction);
// Adds a call for each row and each of its directions.
void add_transfers(Calls &calls, const std::vector<TransferCall> &table);
