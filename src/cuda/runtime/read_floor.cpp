#include "cuda/runtime/read_floor.hpp"

#include "cuda/runtime/kernel.hpp"

namespace bitkiln::cuda {

void launch_read(const void* bytes, int64_t count, void* sink, int blocks_per_sm, int index,
                 void* stream) {
  const OnDevice on_device(index);
  const ReadArguments arguments{bytes, count, static_cast<u32*>(sink)};
  Kernel::of(read_source(), index)
      .launch({.blocks_x = blocks_per_sm * device(index).multiprocessors,
               .threads = kReadThreads,
               .stream = stream},
              &arguments);
}

}  // namespace bitkiln::cuda
