#include "gptqmodel/operators/stand_in.hpp"

#include <list>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "base/error.hpp"

namespace bitkiln::torch_ops::gptqmodel {
namespace {

auto& definitions() {
  static std::map<std::string, void (*)()> by_extension;
  return by_extension;
}

// Some extensions have all their operators in the Python package.
void stand_in_for(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const auto found = definitions().find(to<std::string>(stack[0]));
  if (found != definitions().end()) found->second();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bitkiln, library) {
  library.def("_stand_in_for(str extension) -> ()").impl("_stand_in_for", &stand_in_for);
}

StandIn::StandIn(const char* extension, void (*define_operators)()) {
  definitions().emplace(extension, define_operators);
}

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
