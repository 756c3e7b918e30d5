# The reference, the inputs and the code that runs a case. It needs no test framework.
add_library(deltarelay_kernel_support STATIC
  support/case.cpp support/errors.cpp support/guarded_tensor.cpp support/reference.cpp support/run_case.cpp)
target_include_directories(deltarelay_kernel_support PUBLIC .)
target_link_libraries(deltarelay_kernel_support PUBLIC deltarelay_internal)
deltarelay_leave_unsanitized(deltarelay_kernel_support)

# The tests that every back end passes; suite/kernel_test.h shows how an executable instantiates them.
add_library(deltarelay_kernel_suite OBJECT
  suite/accuracy_test.cpp suite/isolation_test.cpp suite/kernel_test.cpp suite/option_test.cpp suite/range_test.cpp
  suite/shape_test.cpp suite/tensor_test.cpp)
target_link_libraries(deltarelay_kernel_suite PUBLIC deltarelay_kernel_support GTest::gtest)
target_compile_options(deltarelay_kernel_suite PRIVATE -Og)
set_target_properties(deltarelay_kernel_suite PROPERTIES UNITY_BUILD ON)

# Adds the named sources of src/cpu to an executable at AVX-512's width, lowered to instructions that every processor has.
function(deltarelay_add_sixteen_lanes target)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/src/cpu/ OUTPUT_VARIABLE sources)
  add_library(${target}_sixteen_lanes OBJECT ${sources})
  target_link_libraries(${target}_sixteen_lanes PRIVATE deltarelay_options)
  target_compile_options(${target}_sixteen_lanes PRIVATE -Og -ffp-contract=off -Wno-psabi)
  target_compile_definitions(${target}_sixteen_lanes PRIVATE DELTARELAY_TARGET=sixteen_lanes DELTARELAY_LANES=16)
  target_link_libraries(${target} PRIVATE ${target}_sixteen_lanes)
endfunction()

add_executable(deltarelay_cpu_tests cpu/cpu_test.cpp cpu/schedule_test.cpp reference_test.cpp)
target_link_libraries(deltarelay_cpu_tests PRIVATE deltarelay_kernel_suite GTest::gtest_main)
deltarelay_add_sixteen_lanes(deltarelay_cpu_tests affine.cpp delta_rule/tasks.cpp)
add_test(NAME cpu_kernels COMMAND deltarelay_cpu_tests)
