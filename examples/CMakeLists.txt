# A project of its own, which uses an installed bitkiln:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.25)
project(bitkiln_examples LANGUAGES C CXX)

find_package(bitkiln 0.1 REQUIRED)

add_executable(run_layer_c run_layer.c)
target_link_libraries(run_layer_c PRIVATE bitkiln::bitkiln)

add_executable(run_layer_cpp run_layer.cpp)
target_compile_features(run_layer_cpp PRIVATE cxx_std_17)
target_link_libraries(run_layer_cpp PRIVATE bitkiln::bitkiln)

# bitkiln needs no toolkit, but this example takes its memory and stream from CUDA's runtime.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(run_layer_on_gpu run_layer_on_gpu.c)
  target_link_libraries(run_layer_on_gpu PRIVATE bitkiln::bitkiln CUDA::cudart_static)
endif()
