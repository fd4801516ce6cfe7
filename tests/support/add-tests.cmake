# Adds tests to CTest. A test is called MACHINE.NAME, and is reported as skipped if it ends with status 77.

configure_file("${CMAKE_CURRENT_LIST_DIR}/register-tests.cmake.in" register-tests.cmake @ONLY)
set(on_machine bash "${CMAKE_CURRENT_LIST_DIR}/on_machine.sh" <MACHINE> $<TARGET_FILE:tests>)

# add_tests(NAMES name... | LIST command...
#           [MACHINES machine...] [PREFIX text] COMMAND command... [ENVIRONMENT NAME=VALUE...] [PROPERTIES ...])
#
# CTest runs the LIST command each time it starts. That prints a line for each test: its name, and then its machines if
# they are not MACHINES. In COMMAND, <MACHINE> and <NAME> stand for those of the test. PREFIX starts each name in CTest.
# Tests that are added while the variable `label` is set have that label.
function(add_tests)
  set(arguments "")
  foreach(argument IN LISTS ARGN)
    string(APPEND arguments " [==[${argument}]==]")
  endforeach()
  get_directory_property(files TEST_INCLUDE_FILES)
  list(LENGTH files count)
  set(file "${CMAKE_CURRENT_BINARY_DIR}/tests-${count}.cmake")
  file(GENERATE OUTPUT "${file}"
    CONTENT "include([==[${PROJECT_BINARY_DIR}/register-tests.cmake]==])\nregister_tests(${arguments} LABEL ${label})\n")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${file}")
endfunction()

# Stands for tests that cannot be built on this machine.
function(add_skipped_test name reason)
  add_tests(NAMES ${name} MACHINES ${ARGN} COMMAND sh -c "echo \"skipped: ${reason}\" && exit 77")
endfunction()

# Makes a program of the sources, and a test of each TEST in them on each of its machines. Any output fails a test,
# since the library prints nothing unless asked. The tests get the variables in `test_environment`.
function(add_test_program program prefix)
  add_executable(${program} ${ARGN})
  target_link_libraries(${program} PRIVATE support)
  # So that the library calls the system calls of support/system.cpp.
  set_target_properties(${program} PROPERTIES ENABLE_EXPORTS ON)
  add_tests(LIST ${emulator} $<TARGET_FILE:${program}> --list PREFIX ${prefix}
    COMMAND ${launcher} $<TARGET_FILE:${program}> <MACHINE> <NAME> ENVIRONMENT ${test_environment}
    PROPERTIES FAIL_REGULAR_EXPRESSION "${failing_output}")
endfunction()

# Makes the test package.NAME of each function check_NAME in a script that uses scratch.sh.
function(add_shell_checks script)
  set(command bash "${CMAKE_CURRENT_SOURCE_DIR}/${script}")
  add_tests(LIST ${command} --list MACHINES package COMMAND ${command} <NAME> PROPERTIES TIMEOUT 600 ${ARGN})
endfunction()
