# Tests that run under the preload library, and the programs that tests/preload runs with and without it.
set(test_environment "LD_PRELOAD=${preload_library}")
if(emulator)
  # qemu itself must not get the library.
  set(test_environment "QEMU_SET_ENV=${test_environment}")
endif()
add_test_program(takeovers preload_ takeovers.cpp)

add_executable(random_calls random_calls.cpp)
target_include_directories(random_calls PRIVATE "${source_root}/examples" ..)
target_link_libraries(random_calls PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Any libcuda.so.1 will do for the linker. At run time it finds that of the machine.
add_library(linked_calls MODULE linked_calls.cpp)
target_link_libraries(linked_calls PRIVATE "${SIM_DIR}/modern/libcuda.so.1")
set_target_properties(linked_calls PROPERTIES SKIP_BUILD_RPATH ON)

add_library(pins_when_loaded MODULE pins_when_loaded.cpp)
target_include_directories(pins_when_loaded PRIVATE "${source_root}/examples")
target_link_libraries(pins_when_loaded PRIVATE ${CMAKE_DL_LIBS})

add_library(neighbour MODULE neighbour.c)
target_link_libraries(neighbour PRIVATE ${CMAKE_DL_LIBS})
