#include "cpu/linear/backend.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "cpu/linear/plan.hpp"
#include "cpu/linear/routing.hpp"
#include "cpu/linear/stages.hpp"
#include "cpu/runtime/huge_pages.hpp"
#include "cpu/runtime/workers.hpp"

namespace bitkiln::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Blueprint& blueprint, const LayerOptions& options, Isa isa)
      : layer_(blueprint, options, isa) {}

  int64_t matrix_bytes() const override { return layer_.layout.bytes(); }

  void pack(const Matrix& matrix, std::byte* bytes, const Threads& threads) const override {
    const int64_t side_bytes = layer_.blueprint.matrix_offset;
    prefer_huge_pages(reinterpret_cast<uintptr_t>(bytes) - side_bytes, side_bytes + matrix_bytes());
    layer_.layout.pack(matrix, bytes, threads);
  }

  Matrix unpack(const std::byte* bytes, const Threads& threads) const override {
    return layer_.layout.unpack(bytes, threads);
  }

  int64_t workspace_bytes(const Call& call) const override {
    return call.routing != nullptr ? routed_workspace_bytes(*this, layer_.blueprint, call)
                                   : plan_of(call).workspace_bytes;
  }

  void multiply(const Call& call) const override {
    if (call.routing != nullptr) return multiply_routed(*this, layer_.blueprint, call);
    const Plan plan = plan_of(call);
    for (int64_t first = 0; first < call.rows; first += plan.batch_rows) {
      const Batch batch{layer_, plan, call, first, std::min(plan.batch_rows, call.rows - first)};
      const Threads& threads = *call.context.threads;
      const auto for_each_row = [&](auto step, int64_t length) {
        share_out(threads, plan.workers, batch.rows, rows_per_claim(length),
                  [&](int64_t row, int64_t worker) { step(batch, row, batch.scratch(worker)); });
      };
      for_each_row(prepare_row, layer_.slots);
      share_out_in_runs(threads, plan.workers, count_strips(batch),
                        [&](int64_t strip, int64_t end, int64_t worker) {
                          multiply_strips(batch, strip, end, batch.scratch(worker));
                        });
      if (layer_.after) for_each_row(transform_products, layer_.blueprint.matrix.channels);
    }
  }

  // The kernels were built with the library.
  void prepare(DType /*dtype*/, int /*device*/) const override {}

  std::string explain(int64_t rows, DType dtype, int /*device*/) const override {
    const Route limbs = layer_.limb_route(rows, dtype);
    const Route route = limbs ? limbs : layer_.whole_route(rows, dtype);
    const Method& method = *route.method;
    const bool fused = rows <= method.kernels.front().fused_rows / route.parts;
    const char* activations = route.parts > 1 ? " of activations split without rounding"
                              : layer_.rounds ? " of activations rounded to int8"
                                              : "";
    return text("cpu {}: {}, decoded {}, {} products{}", name_of(layer_.kernels.isa),
                layer_.layout.format().describe(), fused ? "in registers" : "a panel at a time",
                method.engine->name, activations);
  }

  const Layer& layer() const { return layer_; }

 private:
  Plan plan_of(const Call& call) const {
    return {layer_, call.rows, call.dtype, call.context.threads->count()};
  }

  Layer layer_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Blueprint& blueprint, const LayerOptions& options,
                                      Isa isa) {
  return std::make_unique<CpuBackend>(blueprint, options, isa);
}

const Layer& layer_of(const Backend& backend) {
  return dynamic_cast<const CpuBackend&>(backend).layer();
}

}  // namespace bitkiln::cpu
