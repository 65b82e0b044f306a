bitkiln_component(cpu EXCEPT simd PUBLIC bitkiln_backend)

# Compiles files of simd/ for one instruction set, into a namespace of that name.
function(bitkiln_cpu_kernels isa)
  cmake_parse_arguments(ARG "" "" "FLAGS;SOURCES" ${ARGN})
  list(TRANSFORM ARG_SOURCES PREPEND simd/)
  add_library(bitkiln_cpu_${isa} OBJECT ${ARG_SOURCES})
  target_link_libraries(bitkiln_cpu_${isa} PRIVATE bitkiln_backend)
  target_compile_definitions(bitkiln_cpu_${isa} PRIVATE BITKILN_ISA=${isa})
  # The kernels rely on unrolling and on constants, so they are optimised in every kind of build.
  target_compile_options(bitkiln_cpu_${isa} PRIVATE -O2 -Wall -Wextra -ffp-contract=off ${ARG_FLAGS})
  bitkiln_gcc_options(bitkiln_cpu_${isa} ${idle_passes})
  target_sources(bitkiln_cpu PRIVATE $<TARGET_OBJECTS:bitkiln_cpu_${isa}>)
  set_property(TARGET bitkiln_cpu APPEND PROPERTY BITKILN_ISAS ${isa})
endfunction()

# Each engine takes long enough alone.
file(GLOB engines CONFIGURE_DEPENDS simd/*_engine.cpp)
set_source_files_properties(${engines} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

set(everything rows.cpp transforms.cpp fp32_engine.cpp int8_engine.cpp step_elements.cpp
               step_products.cpp trellis_row.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  # These take a sixth of GCC's time, and find nothing to gain in loops that are unrolled by hand.
  set(idle_passes -fno-dse -fno-gcse -fno-tree-dse -fno-tree-pta --param=max-combine-insns=3)
  set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mtune=skylake-avx512)
  bitkiln_cpu_kernels(avx2 FLAGS ${avx2} SOURCES ${everything})
  bitkiln_cpu_kernels(avx_vnni FLAGS ${avx2} -mavxvnni SOURCES int8_engine.cpp)
  bitkiln_cpu_kernels(avx512 FLAGS ${avx512} SOURCES ${everything})
  bitkiln_cpu_kernels(avx512_vnni FLAGS ${avx512} -mavx512vnni SOURCES int8_engine.cpp)
  bitkiln_cpu_kernels(avx512_bf16 FLAGS ${avx512} -mavx512bf16 SOURCES bf16_engine.cpp)
  bitkiln_cpu_kernels(amx FLAGS ${avx512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8
                      SOURCES bf16_engine.cpp int8_engine.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  bitkiln_cpu_kernels(neon FLAGS -march=armv8.2-a+dotprod SOURCES ${everything})
else()
  message(FATAL_ERROR "bitkiln runs on x86-64 and AArch64, not on ${CMAKE_SYSTEM_PROCESSOR}")
endif()
