#pragma once

#include "cuda/runtime/kernel.hpp"

// A CUDA graph of kernels that run one after another. It is built node by node, because capturing a
// stream would fail any other thread that waits for the device meanwhile.
namespace bitkiln::cuda {

// A context of the device must be current for all of these.
class GraphBuilder final : public LaunchSink {
 public:
  GraphBuilder();
  ~GraphBuilder() override;
  GraphBuilder(const GraphBuilder&) = delete;
  GraphBuilder& operator=(const GraphBuilder&) = delete;

  bool needs_arguments() const override { return true; }
  void add(const Kernel& kernel, const Launch& launch, const void* arguments) override;

  Handle handle() const { return graph_; }

 private:
  Handle graph_ = nullptr;
  Handle last_node_ = nullptr;
};

class Graph {
 public:
  explicit Graph(const GraphBuilder& builder);
  ~Graph();  // does not wait: the driver lets a running graph finish
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  void launch(void* stream) const;

 private:
  Handle executable_ = nullptr;
};

}  // namespace bitkiln::cuda
