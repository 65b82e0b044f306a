#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "formats/read.hpp"

namespace bitkiln {

// Writes a safetensors file piece by piece, so that no more than a piece need be in memory.
class SafetensorsWriter {
 public:
  // Creates the file, which may not exist, for tensors with these names, types and shapes.
  SafetensorsWriter(const std::filesystem::path& path, const TensorMap& outlines);
  SafetensorsWriter(const SafetensorsWriter&) = delete;
  SafetensorsWriter& operator=(const SafetensorsWriter&) = delete;
  ~SafetensorsWriter();

  // Adds to the bytes of one tensor. Tensors may take turns in any order.
  void append(std::string_view name, const void* data, int64_t bytes);
  void append(std::string_view name, const Tensor& piece) {
    append(name, piece.data(), piece.bytes());
  }

  // Checks that every tensor is complete, and only then writes the header and flushes the file.
  void finish();

 private:
  struct Room {
    int64_t next;
    int64_t end;
  };

  void write_at(int64_t offset, const void* data, int64_t bytes) const;
  [[noreturn]] void fail_to_write() const;

  std::string path_;
  std::string header_;
  std::map<std::string, Room, std::less<>> rooms_;
  int descriptor_ = -1;
};

}  // namespace bitkiln
