# Fails if an object compiled for a wide instruction set exports a function from outside that set's namespace.
# The linker could hand such a copy to code that runs on any processor. Takes NM, OBJECT and NAMESPACE.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECT} OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
if(NOT table MATCHES "${NAMESPACE}(7softmax)?8kKernels")
  message(FATAL_ERROR "${OBJECT} does not define ${NAMESPACE}::kKernels")
endif()
string(REGEX MATCHALL " [TW] [^\n]+" functions "${table}")
list(FILTER functions EXCLUDE REGEX "${NAMESPACE}|__clang_call_terminate")
if(functions)
  list(JOIN functions "\n" lines)
  message(FATAL_ERROR "${OBJECT} holds copies of shared functions:\n${lines}")
endif()
