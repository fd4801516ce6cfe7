# `make soak` builds this folder as a project of its own.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.20)
  project(pinned_soak CXX)
  find_package(pinned REQUIRED)
  find_package(Threads REQUIRED)
endif()

add_executable(soak main.cpp worker.cpp)
target_compile_features(soak PRIVATE cxx_std_17)
target_include_directories(soak PRIVATE ../../examples)
target_link_libraries(soak PRIVATE pinned::pinned Threads::Threads ${CMAKE_DL_LIBS})

foreach(machine sim old gpu)
  add_test(NAME ${machine}.a_short_soak_finds_no_fault COMMAND soak 3 ${machine})
  set_tests_properties(${machine}.a_short_soak_finds_no_fault PROPERTIES
    ENVIRONMENT "${environment_${machine}}" SKIP_RETURN_CODE 77 TIMEOUT 180)
endforeach()
