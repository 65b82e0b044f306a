#include "backend/backend.hpp"

#include "base/error.hpp"

namespace bitkiln {

void check_pairing(const MatrixFormat& format, Activations activations) {
  if (activations == Activations::kInt8 && !is_integer(format.element)) {
    fail("activations=\"int8\" needs integer weights; these are {}", format.describe());
  }
  const bool is_fp8 = format.element == Element::kE4M3 || format.element == Element::kE5M2;
  if (activations == Activations::kFp8 && !is_fp8) {
    fail("activations=\"fp8\" needs weights of e4m3fn or e5m2; these are {}", format.describe());
  }
}

}  // namespace bitkiln
