# The CUDA convolution and decoding, run by the emulator, against the CPU's.
# The Python tests compare both with the oracle.
add_executable(emulated_convolution_tests emulated_convolution_test.cpp emulated_slots_test.cpp)
deltarelay_emulate(emulated_convolution_tests convolution/kernels.cu delta_rule/decode/kernels.cu)
target_compile_options(emulated_convolution_tests PRIVATE -Og)
target_link_libraries(emulated_convolution_tests PRIVATE deltarelay_kernel_support GTest::gtest_main)
add_test(NAME emulated_convolution COMMAND emulated_convolution_tests)
