#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "backend/transform_calls.hpp"
#include "base/error.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln::model {

// In a wanted shape, any positive size.
constexpr int64_t kAny = -1;

// A place in a description, which knows its own path for the sake of messages.
class Field {
 public:
  Field(const nlohmann::json& value, std::string path) : value_(&value), path_(std::move(path)) {}

  Field operator[](const char* key) const { return {value_->at(key), path_ + "." + key}; }
  bool has(const char* key) const { return value_->contains(key); }
  explicit operator bool() const { return !value_->is_null(); }

  std::vector<Field> items() const {
    std::vector<Field> all;
    for (const auto& item : *value_) all.emplace_back(item, text("{}[{}]", path_, all.size()));
    return all;
  }

  template <class T>
  T as() const {
    return value_->get<T>();
  }

  int64_t at_least(int64_t least) const {
    const auto number = as<int64_t>();
    if (number < least || number > kMaxFeatures)
      refuse(text("is {}, but must be from {} to {}", number, least, kMaxFeatures));
    return number;
  }

  [[noreturn]] void refuse(const std::string& cause) const { fail("{} {}", path_, cause); }

  // The rest are for arrays.
  Shape shape() const { return value_->at("shape").get<Shape>(); }
  DType dtype() const { return static_cast<DType>(value_->at("dtype").get<int>()); }

  template <class T = void>
  T* array(DType wanted_dtype, const Shape& wanted) const {
    const Shape found = shape();
    const auto matches = [](int64_t size, int64_t wanted_size) {
      return wanted_size == kAny ? size > 0 : size == wanted_size;
    };
    if (dtype() != wanted_dtype || !std::ranges::equal(found, wanted, matches)) {
      refuse(text("is {} {}, but must be {} {}", name_of(dtype()), describe(found),
                  name_of(wanted_dtype), describe(wanted)));
    }
    const auto address = value_->at("address").get<uintptr_t>();
    if (address % 16 != 0) refuse("does not start on a multiple of 16 bytes");
    return reinterpret_cast<T*>(address);
  }

  // Of any float type. Absent for null.
  Reals reals(const Shape& wanted) const {
    if (!*this) return {};
    const DType type = is_float(dtype()) ? dtype() : DType::kF32;
    return {array(type, wanted), type};
  }

 private:
  const nlohmann::json* value_;
  std::string path_;
};

}  // namespace bitkiln::model
