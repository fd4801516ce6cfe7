# What programs that were built against a release rely on.
get_target_property(include_dir pinned::pinned INTERFACE_INCLUDE_DIRECTORIES)

add_executable(every_call every_call.c)
target_link_libraries(every_call PRIVATE pinned::pinned ${CMAKE_DL_LIBS})
foreach(machine IN LISTS machines_CUDA)
  set(name ${machine}.a_program_of_every_call_still_works)
  add_test(NAME ${name} COMMAND bash "${PROJECT_SOURCE_DIR}/on_machine.sh" ${machine} $<TARGET_FILE:tests>
    $<TARGET_FILE:every_call>)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment_${machine}}" SKIP_RETURN_CODE 77 TIMEOUT 90)
endforeach()

file(STRINGS baseline.sh checks REGEX "^check_[a-z_]+\\(\\)")
foreach(check IN LISTS checks)
  string(REGEX REPLACE "^check_([a-z_]+).*" "\\1" name "${check}")
  add_test(NAME package.${name} COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/baseline.sh" check_${name})
  set_tests_properties(package.${name} PROPERTIES
    ENVIRONMENT "INCLUDE=${include_dir};CC=${CMAKE_C_COMPILER}" SKIP_RETURN_CODE 77)
endforeach()
