find_package(OpenMP REQUIRED COMPONENTS CXX)
include(instruction_sets.cmake)

# Compiled once, for any processor.
add_library(deltarelay_cpu OBJECT
  huge_pages.cpp instruction_sets.cpp tensor_kernels.cpp threads.cpp
  attention/kernels.cpp
  convolution/kernels.cpp convolution/strip.cpp
  delta_rule/decode/kernels.cpp delta_rule/kernels.cpp delta_rule/prefill.cpp delta_rule/schedule.cpp
  logprobs/kernels.cpp
  norm/kernels.cpp
  sparse/kernels.cpp sparse/schedule.cpp)
# Compiled once for each instruction set. Each defines a table of kernels; see tables.h.
set(table_sources
  affine.cpp
  attention/tasks.cpp
  convolution/rows.cpp
  delta_rule/decode/step.cpp delta_rule/tasks.cpp
  logprobs/rows.cpp
  norm/rows.cpp
  sparse/tasks.cpp)

target_include_directories(deltarelay_cpu PRIVATE ${PROJECT_BINARY_DIR}/src)
target_link_libraries(deltarelay_cpu PRIVATE deltarelay_options OpenMP::OpenMP_CXX)
target_sources(deltarelay_internal PRIVATE $<TARGET_OBJECTS:deltarelay_cpu>)
target_link_libraries(deltarelay_internal PUBLIC OpenMP::OpenMP_CXX)

# The kernels are optimised in every build type. That inlines each shared inline function into them; a copy left out of
# line would hold wide instructions, and the linker might pick it for everyone. A test checks the objects for such copies.
add_library(deltarelay_cpu_kernel_options INTERFACE)
target_link_libraries(deltarelay_cpu_kernel_options INTERFACE deltarelay_options)
target_compile_options(deltarelay_cpu_kernel_options INTERFACE -O2 -ffp-contract=off -fno-math-errno -Wno-psabi)
if(DELTARELAY_SANITIZE)
  # That check would keep every temporary vector out of the registers.
  target_compile_options(deltarelay_cpu_kernel_options INTERFACE -fno-sanitize-address-use-after-scope)
endif()

get_property(instruction_sets GLOBAL PROPERTY DELTARELAY_INSTRUCTION_SETS)
foreach(name IN LISTS instruction_sets)
  target_sources(deltarelay_cpu_${name} PRIVATE ${table_sources})
  target_link_libraries(deltarelay_cpu_${name} PRIVATE deltarelay_cpu_kernel_options)
  target_sources(deltarelay_internal PRIVATE $<TARGET_OBJECTS:deltarelay_cpu_${name}>)
endforeach()
