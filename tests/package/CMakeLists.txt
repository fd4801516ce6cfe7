# Every way of getting and linking the library.
set(ARCHIVE "" CACHE FILEPATH "The archive that `make dist` made")
set(CARGO_TARGET_DIR "" CACHE PATH "Where cargo has built the library before")

foreach(kind pinned static)
  add_executable(c99_${kind} c99.c)
  target_link_libraries(c99_${kind} PRIVATE pinned::${kind})
  add_tests(NAMES c99_links_${kind} MACHINES package COMMAND $<TARGET_FILE:c99_${kind}>)
endforeach()

foreach(script checks.sh building.sh)
  add_shell_checks(${script} ENVIRONMENT "SOURCE=${source_root}" "LIB=$<TARGET_FILE_DIR:pinned::pinned>"
    "INCLUDE=${include_dir}" "CC=${CMAKE_C_COMPILER}" "CMAKE=${CMAKE_COMMAND}" "CARGO_TARGET_DIR=${CARGO_TARGET_DIR}")
endforeach()

function(add_shipping_test way)
  add_tests(NAMES ${way}_runs_the_main_job MACHINES ${ARGN}
    COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/shipping.sh" <MACHINE> ${way}
    ENVIRONMENT "SOURCE=${source_root}" "ARCHIVE=${ARCHIVE}" "CMAKE=${CMAKE_COMMAND}" "TESTS=$<TARGET_FILE:tests>"
    PROPERTIES TIMEOUT 600 COST 100)
endfunction()
add_shipping_test(the_archive sim gpu)
add_shipping_test(fetch_content sim)
add_shipping_test(a_cargo_git_dependency sim)
