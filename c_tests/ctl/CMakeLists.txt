# The installed pinnedctl. In each script, a function test_NAME is a test on the machines that the line above it lists,
# and without that line on a machine with no GPU.
get_target_property(include_dir pinned::pinned INTERFACE_INCLUDE_DIRECTORIES)
get_filename_component(tool "${include_dir}/../bin/pinnedctl" ABSOLUTE)

add_test_program(live_report pinnedctl_ live.cpp)
target_compile_definitions(live_report PRIVATE PINNEDCTL="${tool}")

foreach(script report page)
  set(path "${CMAKE_CURRENT_SOURCE_DIR}/test_${script}.py")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(READ "${path}" text)
  string(REGEX MATCHALL "(# On: [a-z ]+\n)?def test_[a-z0-9_]+" declarations "${text}")
  foreach(declaration IN LISTS declarations)
    string(REGEX MATCH "(# On: ([a-z ]+)\n)?def test_(.*)" declaration "${declaration}")
    set(behaviour ${CMAKE_MATCH_3})
    string(REPLACE " " ";" machines "${CMAKE_MATCH_2}")
    if(NOT machines)
      set(machines none)
    endif()
    foreach(machine IN LISTS machines)
      set(name ${machine}.pinnedctl_${behaviour})
      add_test(NAME ${name} COMMAND python3 -B "${path}" ${machine} ${behaviour})
      set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 180
        ENVIRONMENT "PINNEDCTL=${tool};LIVE=$<TARGET_FILE:live_report>;${environment_${machine}}")
    endforeach()
  endforeach()
endforeach()
