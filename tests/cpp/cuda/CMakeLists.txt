# The CUDA kernels, compiled for the host against the headers in emulator/. They need neither nvcc nor a GPU.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()

include(${PROJECT_SOURCE_DIR}/src/cuda/sources.cmake)
set(sources ${DELTARELAY_CUDA_HOST_SOURCES})
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/cuda/)
foreach(source IN LISTS DELTARELAY_CUDA_GENERAL_SOURCES DELTARELAY_CUDA_HOPPER_SOURCES)
  set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/${source}.cpp)
  file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"cuda/${source}\"  // NOLINT(bugprone-suspicious-include)\n")
  set_source_files_properties(${wrapper} PROPERTIES COMPILE_OPTIONS -Og)
  list(APPEND sources ${wrapper})
endforeach()

add_executable(deltarelay_emulated_cuda_tests emulated_test.cpp ${sources}
  emulator/hopper_instructions.cpp emulator/instructions.cpp emulator/machine.cpp emulator/runtime.cpp)
target_include_directories(deltarelay_emulated_cuda_tests BEFORE PRIVATE emulator)
target_compile_options(deltarelay_emulated_cuda_tests PRIVATE -fno-strict-aliasing -fcf-protection=none -mf16c)
target_link_libraries(deltarelay_emulated_cuda_tests PRIVATE deltarelay_kernel_suite GTest::gtest_main)
foreach(shard 0 1 2 3)
  add_test(NAME emulated_cuda_kernels_${shard} COMMAND deltarelay_emulated_cuda_tests)
  set_tests_properties(emulated_cuda_kernels_${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=4;GTEST_SHARD_INDEX=${shard}")
endforeach()
