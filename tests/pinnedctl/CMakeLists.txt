# The installed pinnedctl.
get_filename_component(tool "${include_dir}/../bin/pinnedctl" ABSOLUTE)

add_test_program(live_report pinnedctl_ live.cpp)
target_compile_definitions(live_report PRIVATE PINNEDCTL="${tool}")

file(GLOB scripts CONFIGURE_DEPENDS test_*.py)
foreach(script IN LISTS scripts)
  add_tests(LIST python3 -B "${script}" --list PREFIX pinnedctl_ COMMAND python3 -B "${script}" <MACHINE> <NAME>
    ENVIRONMENT "PINNEDCTL=${tool}" "LIVE=$<TARGET_FILE:live_report>" "HOLLOW=$<TARGET_FILE:hollow_driver>")
endforeach()
