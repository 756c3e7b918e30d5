get_property(wide_sets GLOBAL PROPERTY DELTARELAY_INSTRUCTION_SETS)
list(REMOVE_ITEM wide_sets portable)
foreach(name IN LISTS wide_sets)
  add_test(NAME symbols_${name}
    COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNAMESPACE=${name} "-DOBJECTS=$<TARGET_OBJECTS:deltarelay_cpu_${name}>"
      -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
  set_tests_properties(symbols_${name} PROPERTIES LABELS ordinary)
endforeach()
