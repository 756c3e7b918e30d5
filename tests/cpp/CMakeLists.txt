find_package(GTest REQUIRED)
add_subdirectory(api)
add_subdirectory(kernels)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_subdirectory(cuda)
  add_subdirectory(convolution)
endif()
add_subdirectory(attention)

# These have the label "ordinary": ThreadSanitizer excludes the other sanitizers, and the symbols are those that ship.
if(NOT DELTARELAY_SANITIZE)
  add_subdirectory(symbols)
  add_subdirectory(threads)
endif()
