#include "cuda/runtime/graph.hpp"

#include <array>

namespace bitkiln::cuda {
namespace {

// CUDA_KERNEL_NODE_PARAMS_v2
struct KernelNode {
  Handle function;
  std::array<int, 3> grid;
  std::array<int, 3> block;
  int shared_bytes;
  const void** arguments;
  void** extra;
  Handle kernel;
  Handle context;
};

// CUgraphEdgeData, for an edge that ends once the first kernel lets the next one start.
struct ProgrammaticEdge {
  unsigned char from_port = 1;
  unsigned char to_port = 0;
  unsigned char type = 1;
  std::array<unsigned char, 5> reserved{};
};

// CUkernelNodeAttrValue
struct alignas(8) NodeAttribute {
  std::array<int, 16> value;
};

constexpr int kClusterSize = 4;

}  // namespace

GraphBuilder::GraphBuilder() {
  static const DriverFunction<Handle*, unsigned> create("cuGraphCreate");
  create(&graph_, 0);
}

GraphBuilder::~GraphBuilder() {
  static const DriverFunction<Handle> destroy("cuGraphDestroy");
  destroy.ignoring_failure(graph_);
}

void GraphBuilder::add(const Kernel& kernel, const Launch& launch, const void* arguments) {
  static const DriverFunction<Handle*, Handle> get_function("cuKernelGetFunction");
  static const DriverFunction<Handle*, Handle, const Handle*, size_t, const KernelNode*> add_node(
      "cuGraphAddKernelNode_v2");
  static const DriverFunction<Handle, int, const NodeAttribute*> set_attribute(
      "cuGraphKernelNodeSetAttribute");
  KernelNode description{nullptr,
                         {launch.blocks_x, launch.blocks_y, 1},
                         {launch.threads, 1, 1},
                         launch.shared_bytes,
                         &arguments,
                         nullptr,
                         nullptr,
                         nullptr};
  get_function(&description.function, kernel.handle());
  const bool follows = last_node_ != nullptr;
  const bool overlaps =
      follows && launch.overlaps_previous && driver_version() >= kOldestDriverWithPdlInGraphs;
  Handle node = nullptr;
  add_node(&node, graph_, follows && !overlaps ? &last_node_ : nullptr,
           follows && !overlaps ? 1 : 0, &description);
  if (launch.cluster > 1) {
    const NodeAttribute cluster{{launch.cluster, 1, 1}};
    set_attribute(node, kClusterSize, &cluster);
  }
  if (overlaps) {
    static const DriverFunction<Handle, const Handle*, const Handle*, const ProgrammaticEdge*,
                                size_t>
        add_edges("cuGraphAddDependencies_v2");
    const ProgrammaticEdge edge;
    add_edges(graph_, &last_node_, &node, &edge, 1);
  }
  last_node_ = node;
}

Graph::Graph(const GraphBuilder& builder) {
  static const DriverFunction<Handle*, Handle, unsigned long long> instantiate(
      "cuGraphInstantiateWithFlags");
  instantiate(&executable_, builder.handle(), 0);
}

Graph::~Graph() {
  static const DriverFunction<Handle> destroy("cuGraphExecDestroy");
  destroy.ignoring_failure(executable_);
}

void Graph::launch(void* stream) const {
  static const DriverFunction<Handle, void*> launch_graph("cuGraphLaunch");
  launch_graph(executable_, stream);
}

}  // namespace bitkiln::cuda
