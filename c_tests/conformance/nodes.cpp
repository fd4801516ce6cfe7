#include "nodes.hpp"

#include "kernels.hpp"
#include "symbol.hpp"

namespace {

constexpr unsigned node_fill = 0x5A;

cudaMemsetParams runtime_memset(const Transfer &x) { return {x.to, 0, node_fill, 1, x.size, 1}; }
cudaMemsetParams strided_memset(const Transfer &x) { return {x.to, x.pitch(), node_fill, 4, x.width() / 4, x.rows()}; }
CUDA_MEMSET_NODE_PARAMS driver_memset(const Transfer &x) { return {address(x.to), 0, node_fill, 1, x.size, 1}; }

cudaGraphNodeParams runtime_copy_node(const Transfer &x) {
  cudaGraphNodeParams node{};
  node.type = cudaGraphNodeTypeMemcpy;
  node.memcpy.copyParams = x.runtime_3d(Shape::linear);
  return node;
}

cudaGraphNodeParams runtime_memset_node(const Transfer &x) {
  cudaGraphNodeParams node{};
  node.type = cudaGraphNodeTypeMemset;
  node.memset = {x.to, 0, node_fill, 1, x.size, 1};
  return node;
}

CUgraphNodeParams driver_copy_node(const Transfer &x) {
  CUgraphNodeParams node{};
  node.type = CU_GRAPH_NODE_TYPE_MEMCPY;
  node.memcpy = {0, 0, current_context(), x.driver_3d(Shape::linear)};
  return node;
}

CUgraphNodeParams driver_memset_node(const Transfer &x) {
  CUgraphNodeParams node{};
  node.type = CU_GRAPH_NODE_TYPE_MEMSET;
  node.memset = {address(x.to), 0, node_fill, 1, x.size, 1, current_context()};
  return node;
}

// These two hold what their parameters point to.
struct WriteNode {
  explicit WriteNode(const Transfer &x) {
    write.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    write.writeValue.address = address(x.to + x.size - 4);
    write.writeValue.value = node_fill;
  }
  const CUDA_BATCH_MEM_OP_NODE_PARAMS *get() const { return &parameters; }

  CUstreamBatchMemOpParams write{};
  CUDA_BATCH_MEM_OP_NODE_PARAMS parameters = {current_context(), 1, &write, 0};
};

struct KernelNode {
  explicit KernelNode(Transfer &x) : arguments{&x.to, &x.from, &x.size} {}
  const CUDA_KERNEL_NODE_PARAMS *get() const { return &parameters; }

  void *arguments[3];
  CUDA_KERNEL_NODE_PARAMS parameters = {copy_kernel(), grid_size, 1,       1,      threads_per_block, 1, 1, 0,
                                        arguments,     nullptr,   nullptr, nullptr};
};

template <void (*queue)(const Transfer &)> void capture(NodeTransfer &x) {
  RUNTIME(cudaStreamBeginCaptureToGraph, x.stream, x.graph, nullptr, nullptr, 0, cudaStreamCaptureModeGlobal);
  const Finally end([&] { cudaStreamEndCapture(x.stream, address_of(cudaGraph_t{})); });
  queue(x);
}

void queue_copy(const Transfer &x) { RUNTIME(cudaMemcpyAsync, x.to, x.from, x.size, cudaMemcpyDefault, x.stream); }
void queue_memset(const Transfer &x) { RUNTIME(cudaMemsetAsync, x.to, node_fill, x.size, x.stream); }
void queue_write(const Transfer &x) { DRIVER(cuStreamWriteValue32, x.stream, address(x.to), node_fill, 0); }

void queue_strided_copy(const Transfer &x) {
  RUNTIME(cudaMemcpy2DAsync, x.to, x.pitch(), x.from, x.pitch(), x.width(), x.rows(), x.kind, x.stream);
}

} // namespace

// The three calls of a node type, which all end in the same arguments.
#define ADD(api, name, ...) {#name, [](NodeTransfer &x) { api(name, &x.node, x.graph, nullptr, __VA_ARGS__); }}
#define SET(api, name, ...) {#name, [](NodeTransfer &x) { api(name, x.node, __VA_ARGS__); }}
#define EXEC(api, name, ...) {#name, [](NodeTransfer &x) { api(name, x.executable, x.node, __VA_ARGS__); }}

std::vector<NodeType> node_types() {
  return {
      {"a copy node", all_ways, ADD(RUNTIME, cudaGraphAddMemcpyNode1D, 0, x.to, x.from, x.size, x.kind),
       SET(RUNTIME, cudaGraphMemcpyNodeSetParams1D, x.to, x.from, x.size, x.kind),
       EXEC(RUNTIME, cudaGraphExecMemcpyNodeSetParams1D, x.to, x.from, x.size, x.kind)},
      {"a copy node", both_ways, ADD(RUNTIME, cudaGraphAddMemcpyNode, 0, address_of(x.runtime_3d(Shape::linear))),
       SET(RUNTIME, cudaGraphMemcpyNodeSetParams, address_of(x.runtime_3d(Shape::linear))),
       EXEC(RUNTIME, cudaGraphExecMemcpyNodeSetParams, address_of(x.runtime_3d(Shape::linear)))},
      {"a copy node", both_ways, ADD(RUNTIME, cudaGraphAddNode, nullptr, 0, address_of(runtime_copy_node(x))),
       SET(RUNTIME, cudaGraphNodeSetParams, address_of(runtime_copy_node(x))),
       EXEC(RUNTIME, cudaGraphExecNodeSetParams, address_of(runtime_copy_node(x)))},
      {"a copy node", both_ways,
       ADD(DRIVER, cuGraphAddMemcpyNode, 0, address_of(x.driver_3d(Shape::linear)), current_context()),
       SET(DRIVER, cuGraphMemcpyNodeSetParams, address_of(x.driver_3d(Shape::linear))),
       EXEC(DRIVER, cuGraphExecMemcpyNodeSetParams, address_of(x.driver_3d(Shape::linear)), current_context())},
      {"a copy node", both_ways, ADD(DRIVER, cuGraphAddNode, nullptr, 0, address_of(driver_copy_node(x))),
       SET(DRIVER, cuGraphNodeSetParams, address_of(driver_copy_node(x))),
       EXEC(DRIVER, cuGraphExecNodeSetParams, address_of(driver_copy_node(x)))},
      {"a copy node", uploads,
       ADD(RUNTIME, cudaGraphAddMemcpyNodeToSymbol, 0, device_symbol, x.from, x.size, 0, x.kind),
       SET(RUNTIME, cudaGraphMemcpyNodeSetParamsToSymbol, device_symbol, x.from, x.size, 0, x.kind),
       EXEC(RUNTIME, cudaGraphExecMemcpyNodeSetParamsToSymbol, device_symbol, x.from, x.size, 0, x.kind)},
      {"a copy node", downloads,
       ADD(RUNTIME, cudaGraphAddMemcpyNodeFromSymbol, 0, x.to, device_symbol, x.size, 0, x.kind),
       SET(RUNTIME, cudaGraphMemcpyNodeSetParamsFromSymbol, x.to, device_symbol, x.size, 0, x.kind),
       EXEC(RUNTIME, cudaGraphExecMemcpyNodeSetParamsFromSymbol, x.to, device_symbol, x.size, 0, x.kind)},
      {"a copy node", all_ways, {"a captured cudaMemcpyAsync", capture<queue_copy>}},
      {"a 3D copy node",
       all_ways,
       ADD(RUNTIME, cudaGraphAddMemcpyNode, 0, address_of(x.runtime_3d(Shape::strided))),
       SET(RUNTIME, cudaGraphMemcpyNodeSetParams, address_of(x.runtime_3d(Shape::strided))),
       {},
       Shape::strided},
      {"a 2D copy node",
       all_ways,
       {"a captured cudaMemcpy2DAsync", capture<queue_strided_copy>},
       {},
       {},
       Shape::strided},

      {"a memset node", downloads, ADD(RUNTIME, cudaGraphAddMemsetNode, 0, address_of(runtime_memset(x))),
       SET(RUNTIME, cudaGraphMemsetNodeSetParams, address_of(runtime_memset(x))),
       EXEC(RUNTIME, cudaGraphExecMemsetNodeSetParams, address_of(runtime_memset(x)))},
      {"a memset node", downloads, ADD(RUNTIME, cudaGraphAddNode, nullptr, 0, address_of(runtime_memset_node(x))),
       SET(RUNTIME, cudaGraphNodeSetParams, address_of(runtime_memset_node(x))),
       EXEC(RUNTIME, cudaGraphExecNodeSetParams, address_of(runtime_memset_node(x)))},
      {"a memset node", downloads,
       ADD(DRIVER, cuGraphAddMemsetNode, 0, address_of(driver_memset(x)), current_context()),
       SET(DRIVER, cuGraphMemsetNodeSetParams, address_of(driver_memset(x))),
       EXEC(DRIVER, cuGraphExecMemsetNodeSetParams, address_of(driver_memset(x)), current_context())},
      {"a memset node", downloads, ADD(DRIVER, cuGraphAddNode, nullptr, 0, address_of(driver_memset_node(x))),
       SET(DRIVER, cuGraphNodeSetParams, address_of(driver_memset_node(x))),
       EXEC(DRIVER, cuGraphExecNodeSetParams, address_of(driver_memset_node(x)))},
      {"a memset node", downloads, {"a captured cudaMemsetAsync", capture<queue_memset>}},
      {"a 2D memset node",
       downloads,
       ADD(RUNTIME, cudaGraphAddMemsetNode, 0, address_of(strided_memset(x))),
       SET(RUNTIME, cudaGraphMemsetNodeSetParams, address_of(strided_memset(x))),
       {},
       Shape::strided},

      {"a write node", downloads, ADD(DRIVER, cuGraphAddBatchMemOpNode, 0, WriteNode(x).get()),
       SET(DRIVER, cuGraphBatchMemOpNodeSetParams, WriteNode(x).get()),
       EXEC(DRIVER, cuGraphExecBatchMemOpNodeSetParams, WriteNode(x).get())},
      {"a write node", downloads, {"a captured cuStreamWriteValue32", capture<queue_write>}},
      {"a kernel node", both_ways, ADD(DRIVER, cuGraphAddKernelNode, 0, KernelNode(x).get()),
       SET(DRIVER, cuGraphKernelNodeSetParams, KernelNode(x).get()),
       EXEC(DRIVER, cuGraphExecKernelNodeSetParams, KernelNode(x).get())},
      {"a kernel node", both_ways, {"a captured cuLaunchKernel", capture<launch_copy_kernel>}},
  };
}
