# The examples that need other software.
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
