foreach(target avx2 avx512)
  foreach(objects cpu_${target} cpu_attention_${target})
    if(TARGET deltarelay_${objects})
      add_test(NAME symbols_${objects}
        COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNAMESPACE=${target} -DOBJECT=$<TARGET_OBJECTS:deltarelay_${objects}>
          -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
      set_tests_properties(symbols_${objects} PROPERTIES LABELS ordinary)
    endif()
  endforeach()
endforeach()
