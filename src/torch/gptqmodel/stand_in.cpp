#include "torch/gptqmodel/stand_in.hpp"

#include <list>
#include <mutex>
#include <string>
#include <string_view>

#include "core/error.hpp"

namespace bitkiln::torch_ops::gptqmodel {

void define(const char* space, std::initializer_list<Operator> operators) {
  using Library = torch::stable::detail::StableLibrary;
  static std::mutex mutex;
  static auto& libraries = *new std::list<Library>;  // destroying one would undo its definitions
  const std::lock_guard lock(mutex);
  Library& schemas =
      libraries.emplace_back(Library::Kind::FRAGMENT, space, nullptr, __FILE__, __LINE__);
  Library& kernels = libraries.emplace_back(Library::Kind::IMPL, space, "CompositeExplicitAutograd",
                                            __FILE__, __LINE__);
  for (const auto& [schema, kernel] : operators) {
    schemas.def(schema);
    kernels.impl(std::string(schema, std::string_view(schema).find('(')).c_str(), kernel);
  }
}

void check_on_cpu(const TorchTensor& tensor, std::string_view name) {
  if (tensor.device().type != BITKILN_CPU) {
    fail("{} is {}, but must be on the CPU", name, tensor.describe());
  }
}

}  // namespace bitkiln::torch_ops::gptqmodel
