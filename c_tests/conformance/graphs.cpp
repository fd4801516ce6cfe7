// Graphs of one node: launched as they are, and after the node has been moved to other memory.
#include "nodes.hpp"

namespace {

class Graph {
public:
  Graph(const NodeCall &add, const Transfer &transfer) : state_{transfer, nullptr, nullptr, nullptr} {
    RUNTIME(cudaGraphCreate, &state_.graph, 0);
    add.make(state_);
  }
  Graph(const Graph &) = delete;

  ~Graph() {
    if (state_.executable) cudaGraphExecDestroy(state_.executable);
    cudaGraphDestroy(state_.graph);
  }

  void launch() {
    if (!state_.executable) RUNTIME(cudaGraphInstantiate, &state_.executable, state_.graph, 0);
    RUNTIME(cudaGraphLaunch, state_.executable, state_.stream);
    RUNTIME(cudaStreamSynchronize, state_.stream);
  }

  void set(const NodeCall &call, const Transfer &transfer) {
    static_cast<Transfer &>(state_) = transfer;
    call.make(state_);
  }

  void update_from(const Graph &other) {
    RUNTIME(cudaGraphExecUpdate, state_.executable, other.state_.graph, address_of(cudaGraphExecUpdateResultInfo{}));
  }

private:
  NodeTransfer state_;
};

// Each changes the operands into those that a node has before and after a move.
const struct Move {
  const char *name;
  void (*place)(Operands &before, Operands &after);
} moves[] = {
    {"moved from cudaHostAlloc's memory", [](Operands &before, Operands &) { before.block = before.other; }},
    {"moved to cudaHostAlloc's memory", [](Operands &, Operands &after) { after.block = after.other; }},
    {"moved within the block",
     [](Operands &before, Operands &after) {
       before.size = after.size /= 2;
       after.block += after.size;
     }},
};

using Update = void (*)(const NodeType &, const Transfer &before, const Transfer &after);

void set_in_graph(const NodeType &type, const Transfer &before, const Transfer &after) {
  Graph graph(type.add, before);
  graph.set(type.set, after);
  graph.launch();
}

void set_in_executable(const NodeType &type, const Transfer &before, const Transfer &after) {
  Graph graph(type.add, before);
  graph.launch();
  graph.set(type.set_in_executable, after);
  graph.launch();
}

void update_executable(const NodeType &type, const Transfer &before, const Transfer &after) {
  Graph graph(type.add, before);
  graph.launch();
  graph.update_from(Graph(type.add, after));
  graph.launch();
}

void add_moves(Calls &calls, const std::string &name, const NodeType &type, Update update) {
  for (const Direction direction : type.directions) {
    if (direction != upload && direction != download) continue;
    for (const Move &move : moves) {
      const auto make = [=](Operands &x) {
        Operands before = x, after = x;
        move.place(before, after);
        update(type, Transfer(before, direction), Transfer(after, direction));
      };
      calls.push_back({name + ", " + name_of(direction) + ", " + move.name, make, Support::required, large_size});
    }
  }
}

} // namespace

void add_graphs(Calls &calls) {
  for (const NodeType &type : node_types()) {
    const std::string made = type.name + " from " + type.add.name;
    add_transfers(calls, {{made, [type](const Transfer &x) { Graph(type.add, x).launch(); }, type.directions}});
    if (type.set.make) add_moves(calls, type.set.name + (" of " + type.name), type, set_in_graph);
    if (type.set_in_executable.make)
      add_moves(calls, type.set_in_executable.name + (" of " + type.name), type, set_in_executable);
    if (type.shape == Shape::linear) add_moves(calls, "cudaGraphExecUpdate of " + made, type, update_executable);
  }
}
