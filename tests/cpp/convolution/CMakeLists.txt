# The CUDA convolution and decoding, run by the emulator, against the CPU's.
# The Python tests compare both with the oracle.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()

set(emulator ${PROJECT_SOURCE_DIR}/tests/cpp/cuda/emulator)
set(wrappers)
foreach(folder convolution decode)
  set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/${folder}.cu.cpp)
  file(CONFIGURE OUTPUT ${wrapper}
    CONTENT "#include \"cuda/${folder}/kernels.cu\"  // NOLINT(bugprone-suspicious-include)\n")
  list(APPEND wrappers ${wrapper})
endforeach()
add_executable(emulated_convolution_tests emulated_convolution_test.cpp emulated_slots_test.cpp ${wrappers}
  ${PROJECT_SOURCE_DIR}/src/cuda/delta_rule/arguments.cpp
  ${emulator}/instructions.cpp ${emulator}/machine.cpp ${emulator}/runtime.cpp)
target_include_directories(emulated_convolution_tests BEFORE PRIVATE ${emulator})
target_compile_options(emulated_convolution_tests PRIVATE -Og -fno-strict-aliasing -fcf-protection=none -mf16c)
target_link_libraries(emulated_convolution_tests PRIVATE deltarelay_kernel_support GTest::gtest_main)
add_test(NAME emulated_convolution COMMAND emulated_convolution_tests)
