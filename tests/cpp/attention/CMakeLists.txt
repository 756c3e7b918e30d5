# The attention kernels against a float64 reference: the CPU's, and on x86-64 the CUDA ones in the emulator.
add_executable(attention_tests attention_test.cpp scene.cpp)
target_compile_options(attention_tests PRIVATE -O1)
target_link_libraries(attention_tests PRIVATE deltarelay_kernel_support GTest::gtest_main)
add_test(NAME attention_kernels COMMAND attention_tests)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  include(${PROJECT_SOURCE_DIR}/src/cuda/sources.cmake)
  set(kernels ${DELTARELAY_CUDA_ATTENTION_SOURCES} ${DELTARELAY_CUDA_HOPPER_ATTENTION_SOURCES} tensor_kernels.cu)
  list(TRANSFORM kernels REPLACE ".+" "#include \"cuda/\\0\"  // NOLINT(bugprone-suspicious-include)\n")
  list(JOIN kernels "" includes)
  set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/kernels.cu.cpp)
  file(CONFIGURE OUTPUT ${wrapper} CONTENT "${includes}")
  set_source_files_properties(${wrapper} PROPERTIES COMPILE_OPTIONS -Og)

  set(emulator ${PROJECT_SOURCE_DIR}/tests/cpp/cuda/emulator)
  add_library(emulated_attention OBJECT ${wrapper} ${PROJECT_SOURCE_DIR}/src/cuda/attention/passes.cpp
    ${PROJECT_SOURCE_DIR}/src/cuda/delta_rule/arguments.cpp
    ${emulator}/hopper_instructions.cpp ${emulator}/instructions.cpp ${emulator}/machine.cpp ${emulator}/runtime.cpp)
  target_include_directories(emulated_attention BEFORE PRIVATE ${emulator})
  target_compile_options(emulated_attention PRIVATE -fno-strict-aliasing -fcf-protection=none -mf16c)
  target_link_libraries(emulated_attention PRIVATE deltarelay_options)
  target_link_libraries(attention_tests PRIVATE emulated_attention)
  target_include_directories(attention_tests PRIVATE ${emulator})
  target_compile_definitions(attention_tests PRIVATE DELTARELAY_EMULATED)
endif()

foreach(target avx2 avx512)
  if(TARGET deltarelay_cpu_attention_${target})
    add_test(NAME attention_symbols_${target}
      COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNAMESPACE=${target}
        -DOBJECT=$<TARGET_OBJECTS:deltarelay_cpu_attention_${target}>
        -P ${PROJECT_SOURCE_DIR}/tests/cpp/kernels/cpu/check_symbols.cmake)
  endif()
endforeach()

# The CPU kernels at AVX-512's width, lowered to instructions that every processor has.
add_library(attention_sixteen_lanes OBJECT ${PROJECT_SOURCE_DIR}/src/cpu/attention/tasks.cpp)
target_link_libraries(attention_sixteen_lanes PRIVATE deltarelay_options)
target_compile_options(attention_sixteen_lanes PRIVATE -Og -ffp-contract=off -Wno-psabi)
target_compile_definitions(attention_sixteen_lanes PRIVATE DELTARELAY_TARGET=sixteen_lanes DELTARELAY_LANES=16)
target_link_libraries(attention_tests PRIVATE attention_sixteen_lanes)
