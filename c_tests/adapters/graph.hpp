// A capture, announced as at::cuda::CUDAGraph does.
#pragma once

#include "installed.hpp"

struct Graph {
  Graph(at::HostAllocator &allocator, cu::Stream stream, c10::MempoolId_t id = {1, 0})
      : allocator(allocator), stream(stream), id(id) {
    set_current_stream(stream);
    allocator.begin_allocate_to_pool(id, [stream](c10::Stream asked) { return asked == torch_stream(stream); });
    CU(StreamBeginCapture(stream, cu::global_mode));
  }
  void end() {
    CU(StreamEndCapture(stream, &graph));
    allocator.end_allocate_to_pool(id);
    set_current_stream(nullptr);
  }
  void replay() {
    cu::Handle executable = nullptr;
    CU(GraphInstantiateWithFlags(&executable, graph, 0));
    CU(GraphLaunch(executable, stream));
    CU(GraphExecDestroy(executable));
  }
  void destroy() {
    CU(GraphDestroy(graph));
    allocator.release_pool(id);
  }

  at::HostAllocator &allocator;
  const cu::Stream stream;
  const c10::MempoolId_t id;
  cu::Handle graph = nullptr;
};
