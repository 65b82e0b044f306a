find_package(GTest REQUIRED)
include(GoogleTest)

add_subdirectory(support)
foreach(directory core formats jit cpu cuda cuda/ops cuda/runtime fuzz api)
  add_subdirectory(${directory})
endforeach()
