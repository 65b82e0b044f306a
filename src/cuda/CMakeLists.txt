set(device_code
  core/element.hpp
  cuda/kernels/accumulate.cuh
  cuda/kernels/accumulate_bytes.cuh
  cuda/kernels/accumulator.cuh
  cuda/kernels/codes.cuh
  cuda/kernels/config.hpp
  cuda/kernels/decode.cuh
  cuda/kernels/decode_bytes.cuh
  cuda/kernels/feed_weights.cuh
  cuda/kernels/feed_x.cuh
  cuda/kernels/foreign.cuh
  cuda/kernels/foreign_codes.hpp
  cuda/kernels/foreign_expansion.hpp
  cuda/kernels/foreign_jobs.hpp
  cuda/kernels/foreign_matrix.hpp
  cuda/kernels/foreign_tables.hpp
  cuda/kernels/gather.cuh
  cuda/kernels/hadamard.cuh
  cuda/kernels/multiply.cuh
  cuda/kernels/pairs.cuh
  cuda/kernels/ptx.cuh
  cuda/kernels/ragged.cuh
  cuda/kernels/read_floor.cuh
  cuda/kernels/real_array.cuh
  cuda/kernels/record.hpp
  cuda/kernels/reduce.cuh
  cuda/kernels/rings.cuh
  cuda/kernels/rms_norm.cuh
  cuda/kernels/rotate.cuh
  cuda/kernels/rotate_backward.cuh
  cuda/kernels/rotation_matrix.cuh
  cuda/kernels/rotation_tile.cuh
  cuda/kernels/round_rows.cuh
  cuda/kernels/route.cuh
  cuda/kernels/row_config.hpp
  cuda/kernels/row_context.cuh
  cuda/kernels/runs.cuh
  cuda/kernels/schedule.cuh
  cuda/kernels/sum_parts.cuh
  cuda/kernels/tensor_turns.cuh
  cuda/kernels/transform.cuh
  cuda/kernels/transform_config.hpp
  cuda/kernels/trellis_search.hpp
  cuda/kernels/turn.cuh
  cuda/kernels/writer.cuh)
list(JOIN device_code "," device_code_names)
list(TRANSFORM device_code PREPEND ${PROJECT_SOURCE_DIR}/src/)
add_custom_command(
  OUTPUT kernel_headers.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src -DFILES=${device_code_names}
          -DOUTPUT=kernel_headers.cpp -P ${PROJECT_SOURCE_DIR}/cmake/embed_sources.cmake
  DEPENDS ${device_code} ${PROJECT_SOURCE_DIR}/cmake/embed_sources.cmake
  VERBATIM)

bitkiln_component(cuda
  SOURCES
    backend.cpp
    candidates.cpp
    cost_model.cpp
    device.cpp
    driver.cpp
    foreign.cpp
    foreign_on_host.cpp
    jobs.cpp
    kernel.cpp
    kernel_source.cpp
    multiply.cpp
    normalizers.cpp
    operators.cpp
    packing.cpp
    plan.cpp
    planner.cpp
    program.cpp
    read_floor.cpp
    rounding.cpp
    routing.cpp
    row_steps.cpp
    transform_source.cpp
    transforms.cpp
    ${CMAKE_CURRENT_BINARY_DIR}/kernel_headers.cpp
  PUBLIC bitkiln_core bitkiln_jit
  PRIVATE ${CMAKE_DL_LIBS})
