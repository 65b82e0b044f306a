#pragma once

#include <cstddef>
#include <vector>

#include "base/threads.hpp"
#include "cuda/kernels/codes/record.hpp"
#include "weight/lowering/matrix.hpp"

namespace bitkiln::cuda {

// A Matrix on a GPU: each segment's records (see kernels/record.hpp), then a normalizer per channel
// if it has scales.
class PackedMatrix {
 public:
  // Pairing gates with their ups needs whole strips, and codes that are not a trellis.
  explicit PackedMatrix(MatrixFormat format, bool pairs_gates = false);

  // For a matrix that others arrange. If its tables are stored apart, this describes only those.
  PackedMatrix(MatrixFormat format, const RecordFormat& record);

  const MatrixFormat& format() const { return format_; }
  const std::vector<RecordFormat>& records() const { return records_; }
  bool pairs_gates() const { return pairs_gates_; }
  int strips() const;
  int blocks(size_t segment) const;
  int64_t normalizers_offset() const { return normalizers_offset_; }
  int64_t bytes() const;

  void pack(const Matrix& matrix, std::byte* bytes, const Threads& threads) const;
  Matrix unpack(const std::byte* bytes, const Threads& threads) const;

 private:
  MatrixFormat format_;
  std::vector<RecordFormat> records_;
  int64_t normalizers_offset_ = 0;
  bool pairs_gates_ = false;
};

}  // namespace bitkiln::cuda
