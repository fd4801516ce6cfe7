# The examples. Without a GPU, `make demo` leaves the copier out, so it runs on the simulated driver here.
add_executable(demo "${source_root}/examples/demo.cpp" "${source_root}/examples/demo_copies.cpp")
target_link_libraries(demo PRIVATE pinned::pinned ${CMAKE_DL_LIBS})
add_test(NAME sim.the_demo_shows_three_kinds_of_copy COMMAND demo)
set_tests_properties(sim.the_demo_shows_three_kinds_of_copy PROPERTIES ENVIRONMENT "${environment_sim}" TIMEOUT 90
  PASS_REGULAR_EXPRESSION "pageable memory[^\n]*right\n  a file[^\n]*right\n[^\n]*scattered[^\n]*right\n$")

set(NIXL_DIR "" CACHE PATH "Holds libnixl_capi.so. If it is empty, the tests that need NIXL are skipped")

add_executable(nixl_transfer "${source_root}/examples/nixl_transfer.cpp")
target_link_libraries(nixl_transfer PRIVATE pinned::pinned ${CMAKE_DL_LIBS})

foreach(machine none sim gpu)
  set(name ${machine}.nixl_moves_blocks_between_two_processes)
  add_test(NAME ${name}
    COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/nixl.sh" ${machine} $<TARGET_FILE:nixl_transfer> $<TARGET_FILE:tests>)
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "NIXL_DIR=${NIXL_DIR};${environment_${machine}}" SKIP_RETURN_CODE 77 TIMEOUT 90)
endforeach()

set(SAFETENSORS_DIR "" CACHE PATH
  "Holds the Python packages safetensors and numpy. If it is empty, the tests use python3's own, or are skipped")

add_executable(load_safetensors "${source_root}/examples/load_safetensors.cpp")
target_link_libraries(load_safetensors PRIVATE pinned::pinned ${CMAKE_DL_LIBS})

set(script "${CMAKE_CURRENT_SOURCE_DIR}/load_safetensors.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${script}")
file(STRINGS "${script}" declarations REGEX "^def test_")
foreach(declaration IN LISTS declarations)
  string(REGEX REPLACE "^def test_([a-z0-9_]+).*" "\\1" behaviour "${declaration}")
  foreach(machine sim gpu)
    set(name ${machine}.safetensors_${behaviour})
    add_test(NAME ${name}
      COMMAND python3 "${script}" ${machine} $<TARGET_FILE:load_safetensors> $<TARGET_FILE:tests> ${behaviour})
    set_tests_properties(${name} PROPERTIES
      ENVIRONMENT "SAFETENSORS_DIR=${SAFETENSORS_DIR};${environment_${machine}}" SKIP_RETURN_CODE 77 TIMEOUT 90)
  endforeach()
endforeach()
