# pinned.hpp, as C++17, as C++20, and in a program of which half has no exceptions.
add_test_program(cpp17 cpp_ buffers.cpp owners.cpp containers.cpp process.cpp copies.cpp layouts.cpp manual.cpp)
add_test_program(cpp20 cpp20_ containers.cpp spans.cpp)
# Most of a file's time goes on the headers.
set_target_properties(cpp17 cpp20 PROPERTIES UNITY_BUILD ON)
set_target_properties(cpp20 PROPERTIES CXX_STANDARD 20)

add_test_program(cpp_mixed cpp_ no_exceptions.cpp mixed.cpp)
set_source_files_properties(no_exceptions.cpp PROPERTIES COMPILE_OPTIONS "-fno-exceptions;-fno-rtti")
# Nothing is inlined, so a function with one name in both halves would be shared.
target_compile_options(cpp_mixed PRIVATE -O0)

if(NOT CHECKER AND NOT emulator)
  add_shell_checks(compiles.sh PREFIX cpp_
    ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER}" "INCLUDE=${include_dir}" "LIBRARY=$<TARGET_FILE:pinned::pinned>")
endif()
