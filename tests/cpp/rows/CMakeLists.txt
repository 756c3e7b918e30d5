# The CUDA gated norm and log-probabilities, run by the emulator, against the CPU's.
# The Python tests compare both with the oracle.
include(${PROJECT_SOURCE_DIR}/src/cuda/sources.cmake)
add_executable(emulated_row_tests emulated_rows_test.cpp)
deltarelay_emulate(emulated_row_tests TOGETHER ${DELTARELAY_CUDA_ROW_SOURCES})
target_compile_options(emulated_row_tests PRIVATE -Og)
target_link_libraries(emulated_row_tests PRIVATE deltarelay_kernel_support GTest::gtest_main)
add_test(NAME emulated_rows COMMAND emulated_row_tests)
