# What programs that were built against a release rely on.
add_executable(every_call every_call.c)
target_link_libraries(every_call PRIVATE pinned::pinned ${CMAKE_DL_LIBS})
if(emulator)
  add_tests(NAMES a_program_of_every_call_still_works MACHINES sim old COMMAND ${emulator} $<TARGET_FILE:every_call>)
  return()
endif()
add_tests(NAMES a_program_of_every_call_still_works MACHINES sim old gpu COMMAND ${on_machine} $<TARGET_FILE:every_call>)

add_shell_checks(baseline.sh ENVIRONMENT "INCLUDE=${include_dir}" "CC=${CMAKE_C_COMPILER}")
