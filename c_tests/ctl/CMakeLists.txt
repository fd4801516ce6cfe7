# The installed pinnedctl. In each script, a function test_NAME is a test on the machines that the line above it lists,
# and without that line on a machine with no GPU.
get_target_property(include_dir pinned::pinned INTERFACE_INCLUDE_DIRECTORIES)
get_filename_component(tool "${include_dir}/../bin/pinnedctl" ABSOLUTE)

add_test_program(live_report pinnedctl_ live.cpp)
target_compile_definitions(live_report PRIVATE PINNEDCTL="${tool}")

set(paths "PINNEDCTL=${tool}" "LIVE=$<TARGET_FILE:live_report>" "HOLLOW=$<TARGET_FILE:hollow_driver>")
foreach(script command_line report page doctor bench)
  set(path "${CMAKE_CURRENT_SOURCE_DIR}/test_${script}.py")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(STRINGS "${path}" lines REGEX "^(# On: |def test_)")
  set(machines none)
  foreach(line IN LISTS lines)
    if(line MATCHES "^# On: (.*)")
      separate_arguments(machines UNIX_COMMAND "${CMAKE_MATCH_1}")
      continue()
    endif()
    string(REGEX REPLACE "^def test_([a-z0-9_]+).*" "\\1" behaviour "${line}")
    foreach(machine IN LISTS machines)
      add_test(NAME ${machine}.pinnedctl_${behaviour} COMMAND python3 -B "${path}" ${machine} ${behaviour})
      set_tests_properties(${machine}.pinnedctl_${behaviour} PROPERTIES
        ENVIRONMENT "${paths};${environment_${machine}}" SKIP_RETURN_CODE 77 TIMEOUT 180)
    endforeach()
    set(machines none)
  endforeach()
endforeach()
