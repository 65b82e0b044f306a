#include "formats/writers/safetensors_writer.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "formats/containers/safetensors.hpp"
#include "formats/json.hpp"

namespace bitkiln {

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, const TensorMap& outlines)
    : path_(path) {
  std::string json = R"({"__metadata__":{"format":"pt"})";
  int64_t offset = 0;
  // With the widest elements first, every tensor is aligned.
  for (const int element_size : {8, 4, 2, 1}) {
    for (const auto& [name, outline] : outlines) {
      if (size_of(outline.dtype()) != element_size) continue;
      Shape shape = outline.shape();
      if (outline.dtype() == DType::kE2M1Pair) shape.back() *= 2;
      const int64_t end = offset + outline.bytes();
      json += text(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                   Json::string(name).dump(), safetensors_name_of(outline.dtype()), describe(shape),
                   offset, end);
      rooms_[name] = {offset, end};
      offset = end;
    }
  }
  json += '}';
  const int64_t length = round_up(std::ssize(json), 8);
  if (length > kMaxHeaderBytes) {
    fail("{} tensors need a header of {} bytes, above the limit of {}", outlines.size(), length,
         kMaxHeaderBytes);
  }
  json.resize(length, ' ');
  header_ = std::string(reinterpret_cast<const char*>(&length), sizeof length) + json;
  descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_to_write();
}

SafetensorsWriter::~SafetensorsWriter() { close(descriptor_); }

void SafetensorsWriter::append(std::string_view name, const void* data, int64_t bytes) {
  const auto room = rooms_.find(name);
  if (room == rooms_.end() || bytes > room->second.end - room->second.next) {
    fail("{} has no room for {} more bytes of {}", path_, bytes, name);
  }
  write_at(std::ssize(header_) + room->second.next, data, bytes);
  room->second.next += bytes;
}

void SafetensorsWriter::finish() {
  for (const auto& [name, room] : rooms_) {
    if (room.next != room.end) fail("{} lacks {} bytes of {}", path_, room.end - room.next, name);
  }
  write_at(0, header_.data(), std::ssize(header_));
  if (fsync(descriptor_) != 0) fail_to_write();
}

void SafetensorsWriter::write_at(int64_t offset, const void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t written =
        pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (written < 0 && errno != EINTR) fail_to_write();
    done += std::max<int64_t>(written, 0);
  }
}

void SafetensorsWriter::fail_to_write() const {
  fail("cannot write {}: {}", path_, std::generic_category().message(errno));
}

}  // namespace bitkiln
