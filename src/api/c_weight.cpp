#include <span>
#include <vector>

#include "api/boundary.hpp"
#include "formats/read.hpp"
#include "quantize/round_to_nearest.hpp"
#include "weight/archive.hpp"
#include "weight/float_rows.hpp"
#include "weight/reference.hpp"
#include "weight/weight_ops.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

bitkiln_status bitkiln_weight_from_tensors(const char* const* names, const bitkiln_tensor* tensors,
                                           int64_t count, const char* config, const char* module,
                                           bitkiln_weight** weight) {
  return guard([&] {
    const std::string module_name = required_text(module, "module");
    TensorMap stored;
    for (int64_t i = 0; i < count; ++i) {
      const std::string name = required_text((&required(names, "names"))[i], "a tensor's name");
      const std::string full_name = text("{}.{}", module_name, name);
      // A weight may share its tensors' elements, and the caller's live only through this call.
      Tensor copy = host_view((&required(tensors, "tensors"))[i], full_name).clone();
      if (!stored.emplace(name, std::move(copy)).second) fail("{} is given twice", full_name);
    }
    const Config rules = Config::parse(required_text(config, "config"));
    return_weight(read_weight(stored, rules, module_name, own_threads()), weight);
  });
}

bitkiln_status bitkiln_weight_from_float(const bitkiln_tensor* matrix, const bitkiln_tensor* bias,
                                         int32_t bits, int64_t group_size, int32_t symmetric,
                                         const bitkiln_threads* threads, bitkiln_weight** weight) {
  return guard([&] {
    return_weight(round_to_nearest(host_view(required(matrix, "matrix"), "the weight"),
                                   bias ? host_view(*bias, "the bias").clone() : Tensor(),
                                   {bits, group_size, symmetric != 0}, CallerThreads(threads)),
                  weight);
  });
}

int64_t bitkiln_weight_in_features(const bitkiln_weight* weight) {
  return weight ? weight->value.in_features : 0;
}

int64_t bitkiln_weight_out_features(const bitkiln_weight* weight) {
  return weight ? weight->value.out_features : 0;
}

bitkiln_status bitkiln_weight_dequantize(const bitkiln_weight* weight, const bitkiln_tensor* dense,
                                         const bitkiln_threads* threads) {
  return guard([&] {
    const Weight& source = required(weight, "weight").value;
    const Tensor out = host_view(required(dense, "dense"), "the dense weight");
    const Shape shape{source.out_features, source.in_features};
    if (out.shape() != shape || !is_float(out.dtype())) {
      fail("the dense weight must be float32, float16 or bfloat16 {}, not {}", describe(shape),
           out.describe());
    }
    check_aligned(*dense, "the dense weight");
    dequantize(source, out.dtype(), dense->data, CallerThreads(threads));
  });
}

bitkiln_status bitkiln_weight_shard(const bitkiln_weight* weight, int32_t dim, int64_t start,
                                    int64_t stop, const bitkiln_threads* threads,
                                    bitkiln_weight** part) {
  return guard([&] {
    return_weight(shard(required(weight, "weight").value, dim, start, stop, CallerThreads(threads)),
                  part);
  });
}

namespace {

Weight concatenated(const bitkiln_weight* const* parts, int64_t count) {
  if (count < 1) fail("cannot concatenate {} weights", count);
  std::vector<Weight> weights;
  for (const bitkiln_weight* part : std::span(&required(parts, "parts"), count)) {
    weights.push_back(required(part, "a part").value);
  }
  return concat(weights);
}

}  // namespace

bitkiln_status bitkiln_weight_concat(const bitkiln_weight* const* parts, int64_t count,
                                     bitkiln_weight** whole) {
  return guard([&] { return_weight(concatenated(parts, count), whole); });
}

// Gives null for parts that differ. Any other failure, such as a lack of memory, is an error.
BITKILN_PRIVATE bitkiln_status bitkiln_private_weight_concat_if_alike(
    const bitkiln_weight* const* parts, int64_t count, bitkiln_weight** whole) {
  return guard([&] {
    try {
      return_weight(concatenated(parts, count), whole);
    } catch (const CannotConcat&) {
      *whole = nullptr;
    }
  });
}

bitkiln_status bitkiln_weight_save(const bitkiln_weight* weight,
                                   void (*write)(void* context, const void* bytes, int64_t size),
                                   void* context) {
  return guard([&] {
    const Tensor saved = archive(required(weight, "weight").value);
    required(write, "write")(context, saved.data(), saved.bytes());
  });
}

bitkiln_status bitkiln_weight_load(const void* bytes, int64_t size, bitkiln_weight** weight) {
  return guard([&] {
    if (size < 1) fail<FormatError>("a saved weight cannot have {} bytes", size);
    const std::byte* first = &required(static_cast<const std::byte*>(bytes), "bytes");
    return_weight(unarchive({first, static_cast<size_t>(size)}), weight);
  });
}

void bitkiln_weight_free(bitkiln_weight* weight) { delete weight; }

// The view has no data if there is no bias, and otherwise lives as long as the weight.
BITKILN_PRIVATE bitkiln_status bitkiln_private_weight_bias(const bitkiln_weight* weight,
                                                           bitkiln_tensor* bias) {
  return guard([&] { *bias = view_of(required(weight, "weight").value.bias); });
}

// `bias` may be null, to drop it.
BITKILN_PRIVATE bitkiln_status bitkiln_private_weight_with_bias(const bitkiln_weight* weight,
                                                                const bitkiln_tensor* bias,
                                                                bitkiln_weight** result) {
  return guard([&] {
    Weight changed = required(weight, "weight").value;
    changed.bias = bias ? host_view(*bias, "the bias").clone() : Tensor();
    if (bias) validate(changed);
    return_weight(std::move(changed), result);
  });
}
