#include <torch/csrc/stable/library.h>

#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "torch/packed_call.hpp"

namespace bitkiln::torch_ops {
namespace {

constexpr bitkiln_device kHost{BITKILN_CPU, 0};

// A *route* is one entry of the ids: a token, and one of the experts chosen for it.
struct SortedRoutes {
  std::vector<int64_t> first;     // [experts + 1]: where each expert's routes begin
  std::vector<int64_t> x_row;     // of each route in sorted order; those of -1 come last
  std::vector<int64_t> position;  // of each route among the sorted ones
};

SortedRoutes sort_routes(const TorchTensor& host_ids, int64_t experts, int64_t routes_per_row) {
  const int64_t routes = host_ids.size();
  const auto bucket_of = [&](int64_t route) {
    const int64_t id = load_integer(host_ids.dtype(), host_ids.data(), route);
    if (id < -1 || id >= experts) fail("an expert id is {}, not in -1..{}", id, experts - 1);
    return id < 0 ? experts : id;
  };
  SortedRoutes sorted{std::vector<int64_t>(experts + 1), std::vector<int64_t>(routes),
                      std::vector<int64_t>(routes)};
  for (int64_t route = 0; route < routes; ++route) ++sorted.first[bucket_of(route)];
  std::exclusive_scan(sorted.first.begin(), sorted.first.end(), sorted.first.begin(), int64_t{0});
  std::vector<int64_t> next = sorted.first;
  for (int64_t route = 0; route < routes; ++route) {
    sorted.position[route] = next[bucket_of(route)]++;
    sorted.x_row[sorted.position[route]] = route / routes_per_row;
  }
  return sorted;
}

void check_routing(const TorchTensor& x, const TorchTensor& ids) {
  if ((ids.dtype() != DType::kI32 && ids.dtype() != DType::kI64) || ids.shape().size() != 2 ||
      !same_device(ids.device(), x.device())) {
    fail("the expert ids are {}, but must be int32 or int64 [M, top_k] beside x ({})",
         ids.describe(), x.describe());
  }
  const size_t rank = x.shape().size();
  if ((rank != 2 && rank != 3) ||
      !std::equal(x.shape().begin(), x.shape().end() - 1, ids.shape().begin())) {
    fail("x is {}, but must be [M, K] or [M, top_k, K] for expert ids of {}", x.describe(),
         ids.describe());
  }
}

struct Operands {
  const api::Layout& layout;
  TorchTensor x;
  TorchTensor ids;
  TorchTensor packed;
  TorchTensor bias;
  bool settled;
};

// The backend routes on the device, so nothing waits for the ids.
TorchTensor on_gpu(Operands& operands, const api::Rows& rows, const Routing& unplaced) {
  auto& [layout, x, ids, packed, bias, settled] = operands;
  if (!ids.is_contiguous()) ids = ids.copy_to(ids.device());
  Routing routing = unplaced;
  routing.ids = ids.data();
  TorchTensor y = TorchTensor::empty(std::array{ids.size(), layout.blueprint.out_features()},
                                     x.dtype(), x.device());
  if (ids.size() == 0) return y;
  multiply(layout,
           {.packed = static_cast<const std::byte*>(packed.data()),
            .dtype = x.dtype(),
            .rows = ids.size(),
            .x = x.data(),
            .x_stride = *rows.stride,
            .y = y.data(),
            .bias = bias ? bias.data() : nullptr,
            .bias_dtype = bias ? bias.dtype() : DType::kF32,
            .weights_settled = settled,
            .routing = &routing},
           x.device());
  return y;
}

// Multiplies each expert that has routes by all of its rows at once.
TorchTensor on_cpu(Operands& operands, const api::Rows& rows, const Routing& routing) {
  auto& [layout, x, ids, packed, bias, settled] = operands;
  const int64_t in_features = layout.blueprint.in_features();
  const int64_t out_features = layout.blueprint.out_features();
  const SortedRoutes routes =
      sort_routes(ids.copy_to(kHost), routing.experts, routing.routes_per_row);
  const TorchTensor sorted_x =
      x.viewed_as(std::array{rows.count, in_features}, std::array{*rows.stride, int64_t{1}})
          .select_rows(routes.x_row);
  TorchTensor sorted_y =
      TorchTensor::empty(std::array{ids.size(), out_features}, x.dtype(), x.device());
  if (routes.first.back() < ids.size()) sorted_y.fill_with_zeros();

  const int64_t element = size_of(x.dtype());
  const DType bias_dtype = bias ? bias.dtype() : DType::kF32;
  const auto at = [](const TorchTensor& tensor, int64_t offset) {
    return tensor ? static_cast<std::byte*>(tensor.data()) + offset : nullptr;
  };
  for (int64_t expert = 0; expert < routing.experts; ++expert) {
    const int64_t first = routes.first[expert];
    if (routes.first[expert + 1] == first) continue;
    multiply(layout,
             {.packed = at(packed, expert * routing.expert_stride),
              .dtype = x.dtype(),
              .rows = routes.first[expert + 1] - first,
              .x = at(sorted_x, first * in_features * element),
              .x_stride = in_features,
              .y = at(sorted_y, first * out_features * element),
              .bias = at(bias, expert * out_features * size_of(bias_dtype)),
              .bias_dtype = bias_dtype},
             x.device());
  }
  return sorted_y.select_rows(routes.position);
}

void experts(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  using torch::stable::detail::to;
  TorchTensor x = TorchTensor::take(stack[0]);
  TorchTensor ids = TorchTensor::take(stack[1]);
  TorchTensor packed = TorchTensor::take(stack[2]);
  TorchTensor bias = TorchTensor::take_optional(stack[3]);
  const api::Layout& layout = *api::bitkiln_private_find_layout(to<int64_t>(stack[4]));
  if (packed.shape().size() != 2) fail("the packed experts are {}, not 2-D", packed.describe());
  const int64_t count = packed.shape()[0];
  const int64_t stride = round_up(layout.bytes, api::kExpertAlignment);
  check_operands(layout, x, packed, bias, count, stride);
  check_routing(x, ids);
  const api::Rows rows = evenly_spaced_rows(x, layout.blueprint.in_features());
  const int64_t tokens = ids.shape()[0];
  const int64_t top_k = ids.shape()[1];
  const int64_t out_features = layout.blueprint.out_features();

  const Routing routing{nullptr, ids.dtype(), x.shape().size() == 2 ? top_k : 1, count, stride};
  Operands operands{layout,          std::move(x),      std::move(ids), std::move(packed),
                    std::move(bias), to<bool>(stack[5])};
  stack[0] = (layout.on_gpu() ? on_gpu : on_cpu)(operands, rows, routing)
                 .viewed_as(std::array{tokens, top_k, out_features},
                            std::array{top_k * out_features, out_features, int64_t{1}})
                 .release();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bitkiln, library) {
  library.def(
      "experts(Tensor x, Tensor ids, Tensor packed, Tensor? bias, int layout, bool settled) "
      "-> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CPU, library) { library.impl("experts", &experts); }

STABLE_TORCH_LIBRARY_IMPL(bitkiln, CUDA, library) { library.impl("experts", &experts); }

}  // namespace bitkiln::torch_ops
