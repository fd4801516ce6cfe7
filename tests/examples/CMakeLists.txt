# The examples. Without a GPU, `make demo` leaves the copier out, so it runs on the simulated driver here.
function(add_example name)
  list(TRANSFORM ARGN PREPEND "${source_root}/examples/")
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE pinned::pinned ${CMAKE_DL_LIBS})
endfunction()

add_example(demo demo.cpp demo_copies.cpp)
add_tests(NAMES the_demo_shows_three_kinds_of_copy MACHINES sim COMMAND $<TARGET_FILE:demo> PROPERTIES
  PASS_REGULAR_EXPRESSION "pageable memory[^\n]*right\n  a file[^\n]*right\n[^\n]*scattered[^\n]*right\n$")

if(NOT FRAMEWORKS)
  return()
endif()
set(label framework)

add_example(nixl_transfer nixl_transfer.cpp)
add_tests(NAMES nixl_moves_blocks_between_two_processes MACHINES none sim gpu ENVIRONMENT "NIXL_DIR=${nixl_dir}"
  COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/nixl.sh" <MACHINE> $<TARGET_FILE:nixl_transfer> $<TARGET_FILE:tests>)

add_example(load_safetensors load_safetensors.cpp)
set(script "${CMAKE_CURRENT_SOURCE_DIR}/load_safetensors.py")
add_tests(LIST python3 "${PROJECT_SOURCE_DIR}/python/harness.py" --list "${script}" MACHINES sim gpu PREFIX safetensors_
  COMMAND python3 "${script}" <MACHINE> $<TARGET_FILE:load_safetensors> $<TARGET_FILE:tests> <NAME>
  ENVIRONMENT "SAFETENSORS_DIR=${safetensors_dir}")
