#include "cpu/linear/routing.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>
#include <utility>

#include "base/arithmetic.hpp"
#include "base/error.hpp"

namespace bitkiln::cpu {
namespace {

// An expert's rows are gathered this many at a time, which bounds the workspace.
constexpr int64_t kMaxStagedRows = 512;

// Offsets. The sorted routes come first.
struct Workspace {
  int64_t x;
  int64_t y;
  int64_t inner;

  Workspace(const Blueprint& blueprint, const Call& call) {
    const int64_t column_bytes = std::min(call.rows, kMaxStagedRows) * size_of(call.dtype);
    x = round_up(call.rows * int64_t{sizeof(int64_t)}, 64);
    y = x + round_up(column_bytes * blueprint.in_features(), 64);
    inner = y + round_up(column_bytes * blueprint.out_features(), 64);
  }
};

class Router {
 public:
  Router(const Backend& backend, const Blueprint& blueprint, const Call& call)
      : backend_(backend),
        blueprint_(blueprint),
        call_(call),
        routing_(*call.routing),
        workspace_(blueprint, call),
        x_bytes_(blueprint.in_features() * size_of(call.dtype)),
        y_bytes_(blueprint.out_features() * size_of(call.dtype)) {}

  void run() const {
    for (std::span<const int64_t> left = sorted_routes(); !left.empty();) {
      const int64_t expert = id_of(left.front());
      const auto is_own = [&](int64_t route) { return id_of(route) == expert; };
      const int64_t own = std::ranges::partition_point(left, is_own) - left.begin();
      const int64_t rows = ceil_div(own, ceil_div(own, kMaxStagedRows));
      if (expert >= 0) {
        multiply(expert, left.first(rows));
      } else {
        for (const int64_t route : left.first(rows)) std::memset(y_of(route), 0, y_bytes_);
      }
      left = left.subspan(rows);
    }
  }

 private:
  int64_t id_of(int64_t route) const {
    return load_integer(routing_.id_dtype, routing_.ids, route);
  }

  const std::byte* x_of(int64_t route) const {
    return static_cast<const std::byte*>(call_.x) +
           route / routing_.routes_per_row * call_.x_stride * size_of(call_.dtype);
  }

  std::byte* y_of(int64_t route) const {
    return static_cast<std::byte*>(call_.y) + route * y_bytes_;
  }

  std::span<const int64_t> sorted_routes() const {
    const std::span routes(reinterpret_cast<int64_t*>(call_.workspace), call_.rows);
    std::iota(routes.begin(), routes.end(), 0);
    for (const int64_t route : routes) {
      if (const int64_t id = id_of(route); id < -1 || id >= routing_.experts) {
        fail("an expert id is {}, not in -1..{}", id, routing_.experts - 1);
      }
    }
    std::ranges::sort(routes, {}, [&](int64_t route) { return std::pair(id_of(route), route); });
    return routes;
  }

  void multiply(int64_t expert, std::span<const int64_t> routes) const {
    Call own = call_;
    own.routing = nullptr;
    own.packed += expert * routing_.expert_stride;
    if (own.bias != nullptr) {
      own.bias = static_cast<const std::byte*>(own.bias) +
                 expert * blueprint_.out_features() * size_of(own.bias_dtype);
    }
    own.rows = std::ssize(routes);
    own.x_stride = blueprint_.in_features();
    own.workspace += workspace_.inner;
    if (own.rows == 1) {
      own.x = x_of(routes.front());
      own.y = y_of(routes.front());
      return backend_.multiply(own);
    }
    std::byte* x = call_.workspace + workspace_.x;
    std::byte* y = call_.workspace + workspace_.y;
    own.x = x;
    own.y = y;
    for_rows(own.rows, x_bytes_,
             [&](int64_t i) { std::memcpy(x + i * x_bytes_, x_of(routes[i]), x_bytes_); });
    backend_.multiply(own);
    for_rows(own.rows, y_bytes_,
             [&](int64_t i) { std::memcpy(y_of(routes[i]), y + i * y_bytes_, y_bytes_); });
  }

  template <class Copy>
  void for_rows(int64_t rows, int64_t row_bytes, const Copy& copy) const {
    constexpr int64_t kBytesPerTask = 128 << 10;
    const Threads& threads = *call_.context.threads;
    threads.for_ranges(rows, ceil_div(kBytesPerTask, row_bytes), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) copy(i);
    });
  }

  const Backend& backend_;
  const Blueprint& blueprint_;
  const Call& call_;
  const Routing& routing_;
  Workspace workspace_;
  int64_t x_bytes_;
  int64_t y_bytes_;
};

}  // namespace

int64_t routed_workspace_bytes(const Backend& backend, const Blueprint& blueprint,
                               const Call& call) {
  // Fewer rows may need more, as they take another engine.
  Call own = call;
  own.routing = nullptr;
  int64_t most = 0;
  for (own.rows = std::min(call.rows, kMaxStagedRows); own.rows > 0; --own.rows) {
    most = std::max(most, backend.workspace_bytes(own));
  }
  return Workspace(blueprint, call).inner + most;
}

void multiply_routed(const Backend& backend, const Blueprint& blueprint, const Call& call) {
  Router(backend, blueprint, call).run();
}

}  // namespace bitkiln::cpu
