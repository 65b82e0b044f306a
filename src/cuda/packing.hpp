#pragma once

#include <cstddef>
#include <vector>

#include "core/matrix.hpp"
#include "core/threads.hpp"
#include "cuda/kernels/record.hpp"

namespace bitkiln::cuda {

// A Matrix on a GPU: each segment's records (see kernels/record.hpp), then a normalizer per channel
// if it has scales.
class PackedMatrix {
 public:
  explicit PackedMatrix(MatrixFormat format);

  // One whose tables lie apart: it holds only the records' tails, and neither packs nor unpacks.
  PackedMatrix(MatrixFormat format, const RecordFormat& record);

  const MatrixFormat& format() const { return format_; }
  const std::vector<RecordFormat>& records() const { return records_; }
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
};

}  // namespace bitkiln::cuda
