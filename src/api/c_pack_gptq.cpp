#include "api/boundary.hpp"
#include "formats/writers/gptq.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

namespace {

uint32_t* output_words(const bitkiln_tensor* tensor, const char* name, const TensorMap& outlines) {
  const Tensor view = host_view(required(tensor, name), name);
  const Tensor& expected = outlines.at(name);
  if (view.describe() != expected.describe()) {
    fail("{} is {}; expected {}", name, view.describe(), expected.describe());
  }
  if (view.data() != tensor->data) fail("{} is not aligned to its elements", name);
  return static_cast<uint32_t*>(tensor->data);
}

}  // namespace

bitkiln_status bitkiln_pack_gptq(const bitkiln_tensor* weight, const bitkiln_tensor* scales,
                                 const bitkiln_tensor* zeros, const bitkiln_tensor* g_idx,
                                 int32_t bits, int32_t planar, const bitkiln_threads* threads,
                                 const bitkiln_tensor* qweight, const bitkiln_tensor* qzeros) {
  return guard([&] {
    const auto input = [](const bitkiln_tensor* tensor, const char* name) {
      return host_view(required(tensor, name), name);
    };
    const PackGptqInputs inputs{input(weight, "weight"),
                                input(scales, "scales"),
                                input(zeros, "zeros"),
                                input(g_idx, "g_idx"),
                                bits,
                                planar != 0};
    const TensorMap outlines = pack_gptq_outlines(inputs);
    pack_gptq(inputs, output_words(qweight, "qweight", outlines),
              output_words(qzeros, "qzeros", outlines), CallerThreads(threads));
  });
}
