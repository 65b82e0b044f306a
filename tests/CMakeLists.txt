find_package(GTest REQUIRED)
include(GoogleTest)

add_subdirectory(support)
foreach(directory base weight jit builder formats quantize cpu cuda cuda/ops cuda/runtime gptqmodel
                  fuzz api)
  add_subdirectory(${directory})
endforeach()
