#include "cuda/linear/dense.hpp"

#include <map>
#include <mutex>

#include "base/error.hpp"
#include "cuda/kernels/linear/config.hpp"
#include "cuda/linear/backend.hpp"
#include "cuda/linear/packing.hpp"

namespace bitkiln::cuda {
namespace {

constexpr RecordFormat kDenseRecord{.bits = 16};
constexpr int kLineEntries = kLineBytes / 2;

std::unique_ptr<Backend> make_dense_backend(int64_t inputs, int64_t outputs) {
  if (inputs % kLineEntries != 0 || std::max(inputs, outputs) > kMaxFeatures) {
    fail("on a GPU the decoder's dense matrices need a multiple of {} inputs; one is [{}, {}]",
         kLineEntries, outputs, inputs);
  }
  Blueprint blueprint;
  blueprint.outline.in_features = inputs;
  blueprint.outline.out_features = outputs;
  blueprint.outline.codes = {kDenseRecord.element, outputs, {{inputs, kDenseRecord.bits}}, {}};
  blueprint.matrix = {kDenseRecord.element,
                      outputs,
                      {{round_up(inputs, kBlockSlots), kDenseRecord.bits, kDenseRecord.unit}}};
  return make_backend(blueprint, PackedMatrix(blueprint.matrix, kDenseRecord));
}

}  // namespace

const Backend& dense_backend(int64_t inputs, int64_t outputs) {
  static std::mutex mutex;
  static auto& backends = *new std::map<std::pair<int64_t, int64_t>, std::unique_ptr<Backend>>;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<Backend>& backend = backends[{inputs, outputs}];
  if (backend == nullptr) backend = make_dense_backend(inputs, outputs);
  return *backend;
}

}  // namespace bitkiln::cuda
