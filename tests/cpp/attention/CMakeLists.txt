# The attention kernels against a float64 reference: the CPU's, and on x86-64 the CUDA ones in the emulator.
add_library(attention_scene OBJECT scene.cpp)
target_link_libraries(attention_scene PUBLIC deltarelay_kernel_support)
deltarelay_leave_unsanitized(attention_scene)

add_executable(attention_tests attention_test.cpp)
target_compile_options(attention_tests PRIVATE -Og)
target_link_libraries(attention_tests PRIVATE attention_scene GTest::gtest_main)
add_test(NAME attention_kernels COMMAND attention_tests)

if(TARGET deltarelay_emulator)
  include(${PROJECT_SOURCE_DIR}/src/cuda/sources.cmake)
  deltarelay_emulate(attention_tests attention/passes.cpp
    TOGETHER ${DELTARELAY_CUDA_ATTENTION_SOURCES} ${DELTARELAY_CUDA_HOPPER_ATTENTION_SOURCES} tensor_kernels.cu)
  target_compile_definitions(attention_tests PRIVATE DELTARELAY_EMULATED)
endif()

deltarelay_add_sixteen_lanes(attention_tests attention/tasks.cpp)
