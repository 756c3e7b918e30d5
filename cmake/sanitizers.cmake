# With DELTARELAY_SANITIZE, every target compiles under AddressSanitizer and UBSan, and the first report ends a program.
if(DELTARELAY_SANITIZE)
  # UBSan's checks of pointers would double the build, and AddressSanitizer reports the accesses that follow anyway.
  set(options -Og -g1 -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
    -fno-sanitize=null,object-size,pointer-overflow,vptr)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${options}>")
  add_link_options(-fsanitize=address,undefined)
  add_compile_definitions(DELTARELAY_SANITIZE)
endif()

# For test code that computes much and is not under test. Its calls of memcpy and memset are still checked.
function(deltarelay_leave_unsanitized target)
  if(DELTARELAY_SANITIZE)
    target_compile_options(${target} PRIVATE -O3 -fno-sanitize=all)
  endif()
endfunction()
