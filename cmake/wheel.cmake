# Sets the build up for the wheel. Its prefix is the Python package's own folder, so it works wherever pip puts that.
set(CMAKE_INSTALL_LIBDIR lib)

if(NOT PINNED_ZIG)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import ziglang; print(ziglang.__path__[0] + '/zig')"
    OUTPUT_VARIABLE PINNED_ZIG OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE pinned_status)
  if(NOT pinned_status EQUAL 0)
    message(FATAL_ERROR "The wheel is linked with the package ziglang. Install it, or let pip isolate the build.")
  endif()
endif()
