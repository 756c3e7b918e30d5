# Through the shared library and the public headers alone.
add_executable(api_tests api_test.cpp attention_test.cpp norm_test.cpp serving_test.cpp sparse_test.cpp)
target_link_libraries(api_tests PRIVATE deltarelay GTest::gtest_main)
target_compile_options(api_tests PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
add_test(NAME api COMMAND api_tests)
add_test(NAME serving_example COMMAND serving)

add_executable(plan_tests executor_test.cpp plan_test.cpp)
target_link_libraries(plan_tests PRIVATE deltarelay_internal GTest::gtest_main)
add_test(NAME plans COMMAND plan_tests)

if(TARGET mpi_split)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  add_executable(mpi_tests mpi_test.cpp)
  target_link_libraries(mpi_tests PRIVATE deltarelay MPI::MPI_CXX GTest::gtest)
  # Open MPI then starts on fewer cores than ranks and in a container, and stays on this host.
  set(settings MCA_rmaps_base_oversubscribe=1 ALLOW_RUN_AS_ROOT=1 ALLOW_RUN_AS_ROOT_CONFIRM=1 MCA_plm=isolated
    MCA_pml=ob1 MCA_btl=self,vader MCA_btl_vader_single_copy_mechanism=none MCA_oob_tcp_if_include=lo)
  list(TRANSFORM settings PREPEND OMPI_)
  list(APPEND settings ASAN_OPTIONS=detect_leaks=0)  # Open MPI never frees what its plugins allocate.
  foreach(program mpi_split mpi_tests)
    add_test(NAME ${program} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 4 $<TARGET_FILE:${program}>)
    set_tests_properties(${program} PROPERTIES ENVIRONMENT "${settings}" TIMEOUT 300)
  endforeach()
endif()

if(TARGET nccl_split)
  find_package(CUDAToolkit REQUIRED)
  add_executable(nccl_tests nccl_test.cpp)
  target_include_directories(nccl_tests SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(nccl_tests PRIVATE deltarelay ${NCCL_LIBRARY} CUDA::cudart_static GTest::gtest_main)
  add_test(NAME nccl COMMAND nccl_tests)
  # CUDA maps memory where AddressSanitizer keeps a gap.
  set_tests_properties(nccl PROPERTIES ENVIRONMENT ASAN_OPTIONS=protect_shadow_gap=0)
endif()
