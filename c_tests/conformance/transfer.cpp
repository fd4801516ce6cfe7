#include "transfer.hpp"

Transfer::Transfer(const Operands &x, Direction direction)
    : to(x.block), from(x.block), size(x.size), kind(cudaMemcpyHostToHost), stream(x.stream) {
  switch (direction) {
  case upload:
    to = x.device;
    kind = cudaMemcpyHostToDevice;
    break;
  case download:
    from = x.device;
    kind = cudaMemcpyDeviceToHost;
    break;
  case to_host:
    to = x.other;
    break;
  case from_host:
    from = x.other;
    break;
  case within_block:
    size /= 2;
    to += size;
    break;
  }
}

cudaExtent Transfer::extent(Shape shape) const {
  return shape == Shape::linear ? cudaExtent{size, 1, 1} : cudaExtent{width(), rows() / 2, 2};
}

cudaPitchedPtr Transfer::pitched(char *pointer, Shape shape) const {
  return {pointer, shape == Shape::linear ? size : pitch(), extent(shape).width, extent(shape).height};
}

cudaMemcpy3DParms Transfer::runtime_3d(Shape shape) const {
  return {nullptr, {}, pitched(from, shape), nullptr, {}, pitched(to, shape), extent(shape), kind};
}

CUDA_MEMCPY2D Transfer::driver_2d() const {
  auto parameters = driver_ends<CUDA_MEMCPY2D>();
  parameters.srcPitch = parameters.dstPitch = pitch();
  parameters.WidthInBytes = width();
  parameters.Height = rows();
  return parameters;
}

const char *name_of(Direction direction) {
  const char *names[] = {"reading", "writing", "to the host", "from the host", "within the block"};
  return names[direction];
}

void add_transfers(Calls &calls, const std::vector<TransferCall> &table) {
  for (const TransferCall &row : table) {
    for (const Direction direction : row.directions) {
      // The CPU makes copies between host buffers, and would take too long over a whole dedicated region.
      const size_t max_size = direction == upload || direction == download ? row.max_size : large_size;
      const auto make = [=, make = row.make](Operands &x) { make(Transfer(x, direction)); };
      calls.push_back({row.name + ", " + name_of(direction), make, row.support, max_size});
    }
  }
}
