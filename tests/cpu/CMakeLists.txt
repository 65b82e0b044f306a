bitkiln_test(cpu
  SOURCES backend_test.cpp cpu_layer.cpp formats_test.cpp integer_test.cpp operators_test.cpp
          step_test.cpp vectors_test.cpp
  LIBRARIES bitkiln_cpu GTest::gmock)

get_target_property(isas bitkiln_cpu BITKILN_ISAS)
foreach(isa IN LISTS isas)
  add_test(NAME CpuKernels.ShareNoCode/${isa}
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
                   "-DOBJECTS=$<TARGET_OBJECTS:bitkiln_cpu_${isa}>"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/shares_no_code.cmake)
endforeach()
