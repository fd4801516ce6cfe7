// The ways to put a transfer into a graph, and to change it there.
#pragma once

#include "transfer.hpp"

// A transfer, with the graph, node and executable that a call is to put it in.
struct NodeTransfer : Transfer {
  cudaGraph_t graph;
  cudaGraphNode_t node;
  cudaGraphExec_t executable;
};

struct NodeCall {
  const char *name = nullptr;
  void (*make)(NodeTransfer &) = nullptr;
};

struct NodeType {
  std::string name;
  Directions directions;
  NodeCall add, set = {}, set_in_executable = {};
  // CUDA updates only linear transfers in an executable.
  Shape shape = Shape::linear;
};

std::vector<NodeType> node_types();
