# Only the communicator and its test are compiled under ThreadSanitizer, which cannot follow OpenMP in the kernels.
add_executable(thread_tests thread_communicator_test.cpp
  ${PROJECT_SOURCE_DIR}/src/comm/communicator.cpp ${PROJECT_SOURCE_DIR}/src/comm/thread_communicator.cpp)
target_compile_options(thread_tests PRIVATE -Og -g1 -fsanitize=thread)
target_link_options(thread_tests PRIVATE -fsanitize=thread)
target_link_libraries(thread_tests PRIVATE deltarelay_internal GTest::gtest_main)

# GCC's ThreadSanitizer cannot start under the wide address randomisation of recent kernels, so turn that off if allowed.
set(launcher setarch ${CMAKE_SYSTEM_PROCESSOR} --addr-no-randomize)
execute_process(COMMAND ${launcher} true RESULT_VARIABLE refused OUTPUT_QUIET ERROR_QUIET)
if(refused)
  set(launcher)
endif()
add_test(NAME thread_communicator COMMAND ${launcher} $<TARGET_FILE:thread_tests>)
set_tests_properties(thread_communicator PROPERTIES LABELS ordinary TIMEOUT 300)
