# The tests of the safe Rust API in tests/api, and its example, on each machine. Cargo has built them beforehand.
set(RUST_DIR "" CACHE PATH "Holds the programs api and copies. If they are not there, their tests are skipped")

# The machines behind each reason for which cargo ignores a test.
set(machines_of_ ${machines_ANY})
set(machines_of_a_process_of_its_own ${machines_ANY})
set(machines_of_CUDA ${machines_CUDA})
set(machines_of_green_contexts ${machines_MODERN})
set(machines_of_the_simulated_driver ${machines_SIMS})

function(add_rust_test machine name)
  add_machine_test(${machine} rust_${name}
    bash "${PROJECT_SOURCE_DIR}/on_machine.sh" ${machine} $<TARGET_FILE:tests> ${launcher} ${ARGN})
endfunction()

file(GLOB sources CONFIGURE_DEPENDS "${source_root}/tests/api/*.rs")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  get_filename_component(module "${source}" NAME_WE)
  file(READ "${source}" text)
  string(REGEX MATCHALL "#\\[test\\]\n[^(]*" declarations "${text}")
  foreach(declaration IN LISTS declarations)
    string(REGEX MATCH "^#\\[test\\]\n(#\\[ignore = \"needs ([^\"]*)\"\\]\n)?fn ([a-z0-9_]+)$" readable "${declaration}")
    set(name ${CMAKE_MATCH_3})
    string(REPLACE " " "_" need "${CMAKE_MATCH_2}")
    if(NOT readable OR NOT DEFINED machines_of_${need})
      message(FATAL_ERROR "${source}: cannot read ${declaration}")
    endif()
    foreach(machine IN LISTS machines_of_${need})
      add_rust_test(${machine} ${name} "${RUST_DIR}/api" --include-ignored --exact ${module}::${name})
      set_tests_properties(${machine}.rust_${name} PROPERTIES FAIL_REGULAR_EXPRESSION " 0 passed")
    endforeach()
  endforeach()
endforeach()

foreach(machine IN LISTS machines_CUDA)
  add_rust_test(${machine} the_copiers_example_runs "${RUST_DIR}/copies")
endforeach()
