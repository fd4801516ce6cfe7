add_executable(soak main.cpp worker.cpp)
target_include_directories(soak PRIVATE "${source_root}/examples" "${source_root}/c_tests")
target_link_libraries(soak PRIVATE pinned::pinned Threads::Threads ${CMAKE_DL_LIBS})
add_tests(NAMES a_short_soak_finds_no_fault MACHINES sim old gpu COMMAND $<TARGET_FILE:soak> 3 <MACHINE>)
