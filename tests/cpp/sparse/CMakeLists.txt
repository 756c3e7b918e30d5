# The CUDA kernels of sparse attention, run by the emulator, against the CPU's.
# The Python tests compare both with the oracle.
include(${PROJECT_SOURCE_DIR}/src/cuda/sources.cmake)
add_executable(emulated_sparse_tests emulated_sparse_test.cpp)
deltarelay_emulate(emulated_sparse_tests sparse/passes.cpp
  TOGETHER ${DELTARELAY_CUDA_SPARSE_SOURCES} ${DELTARELAY_CUDA_HOPPER_SPARSE_SOURCES} tensor_kernels.cu)
target_compile_options(emulated_sparse_tests PRIVATE -Og)
target_link_libraries(emulated_sparse_tests PRIVATE deltarelay_kernel_support GTest::gtest_main)
add_test(NAME emulated_sparse COMMAND emulated_sparse_tests)
