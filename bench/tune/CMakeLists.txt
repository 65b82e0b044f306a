add_executable(bitkiln_tune fit.cpp main.cpp stopwatch.cpp trial_layer.cpp)
target_link_libraries(bitkiln_tune PRIVATE bitkiln_cuda bitkiln_test_support)
target_compile_options(bitkiln_tune PRIVATE -Wall -Wextra -O1)
