# The CUDA convolution and decoding, run by the emulator, against the CPU's.
# The Python tests compare both with the oracle.
include(${PROJECT_SOURCE_DIR}/src/cuda/sources.cmake)
add_executable(emulated_convolution_tests emulated_convolution_test.cpp emulated_slots_test.cpp)
deltarelay_emulate(emulated_convolution_tests ${DELTARELAY_CUDA_CONVOLUTION_SOURCES}
  ${DELTARELAY_CUDA_UPDATE_SOURCES} ${DELTARELAY_CUDA_DECODE_SOURCES})
target_compile_options(emulated_convolution_tests PRIVATE -Og)
target_link_libraries(emulated_convolution_tests PRIVATE deltarelay_kernel_support GTest::gtest_main)
add_test(NAME emulated_convolution COMMAND emulated_convolution_tests)
