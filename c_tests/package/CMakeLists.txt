# Every way of getting and linking the library.
get_target_property(shared_library pinned::pinned IMPORTED_LOCATION)
get_filename_component(lib_dir "${shared_library}" DIRECTORY)
get_target_property(include_dir pinned::pinned INTERFACE_INCLUDE_DIRECTORIES)

foreach(kind pinned static)
  add_executable(c99_${kind} c99.c)
  target_link_libraries(c99_${kind} PRIVATE pinned::${kind})
  add_test(NAME package.c99_links_${kind} COMMAND c99_${kind})
endforeach()

foreach(script checks.sh building.sh)
  file(STRINGS ${script} checks REGEX "^check_[a-z_]+\\(\\)")
  foreach(check IN LISTS checks)
    string(REGEX REPLACE "^check_([a-z_]+).*" "\\1" name "${check}")
    add_test(NAME package.${name} COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/${script}" ${name})
    set(environment "SOURCE=${source_root}" "LIB=${lib_dir}" "INCLUDE=${include_dir}" "CC=${CMAKE_C_COMPILER}"
      "CMAKE=${CMAKE_COMMAND}" "CARGO_TARGET_DIR=${CARGO_TARGET_DIR}")
    set_tests_properties(package.${name} PROPERTIES ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 TIMEOUT 600)
  endforeach()
endforeach()

set(ARCHIVE "" CACHE FILEPATH "The archive that `make dist` made")
foreach(test sim.the_archive gpu.the_archive sim.fetch_content sim.a_cargo_git_dependency)
  string(REPLACE "." ";" arguments ${test})
  list(GET arguments 0 machine)
  set(name ${test}_runs_the_main_job)
  add_test(NAME ${name} COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/shipping.sh" ${arguments})
  set(environment "SOURCE=${source_root}" "ARCHIVE=${ARCHIVE}" "CMAKE=${CMAKE_COMMAND}" "TESTS=$<TARGET_FILE:tests>"
    ${environment_${machine}})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 TIMEOUT 600 COST 100)
endforeach()
