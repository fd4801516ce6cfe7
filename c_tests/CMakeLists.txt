# The C and C++ tests. They know only the installed package, and each runs in a process of its own.
cmake_minimum_required(VERSION 3.20)
project(pinned_tests C CXX)
set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_FLAGS_RELEASE -O1)
# An imported target's header would otherwise count as a system header, and its warnings be hidden.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
add_compile_options(-Wall -Wextra -Werror -Wpedantic)
enable_testing()

set(SIM_DIR "" CACHE PATH "Holds modern/libcuda.so.1 and old/libcuda.so.1, the simulated drivers")
get_filename_component(source_root "${PROJECT_SOURCE_DIR}" DIRECTORY)
find_package(pinned REQUIRED)
find_package(Threads REQUIRED)

# Puts the C++ code of a page of the manual into PAGE.inc, for a test to compile and run.
function(extract_code name)
  set(page "${source_root}/docs/${name}.md")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${page}")
  file(READ "${page}" text)
  string(REGEX MATCHALL "```cpp\n[^`]*```" code "${text}")
  string(REGEX REPLACE "```(;```)?(cpp)?" "" code "${code}")
  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/${name}.inc" CONTENT "${code}" @ONLY)
endfunction()

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(support OBJECT ${support})
target_include_directories(support PUBLIC "${PROJECT_SOURCE_DIR}" "${source_root}/examples" "${PROJECT_BINARY_DIR}")
target_link_libraries(support PUBLIC pinned::pinned Threads::Threads ${CMAKE_DL_LIBS})

# It links neither library: it opens the shared one, and a plug-in that holds the static one.
add_executable(unload support/unload.c)
add_library(plugin MODULE support/plugin.c)
target_link_libraries(plugin PRIVATE pinned::static)
target_link_libraries(unload PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
foreach(library pinned::pinned plugin)
  string(REPLACE "pinned::pinned" "shared_library" name ${library})
  add_test(NAME sim.a_thread_outlives_dlclose_of_the_${name} COMMAND unload $<TARGET_FILE:${library}>)
  set_tests_properties(sim.a_thread_outlives_dlclose_of_the_${name} PROPERTIES
    ENVIRONMENT "LD_LIBRARY_PATH=${SIM_DIR}/modern" FAIL_REGULAR_EXPRESSION ".")
endforeach()

add_library(hollow_driver SHARED support/hollow_driver.c)
set_target_properties(hollow_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY hollow)

# What each machine that a test can run on is made of.
set(environment_gpu "")
set(environment_sim "LD_LIBRARY_PATH=${SIM_DIR}/modern")
set(environment_old "LD_LIBRARY_PATH=${SIM_DIR}/old")
set(environment_hollow "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/hollow")
set(environment_none "CUDA_VISIBLE_DEVICES=-1")

# The machines behind the second argument of TEST.
set(machines_ANY sim old none gpu)
set(machines_CUDA sim old gpu)
set(machines_MODERN sim gpu)
set(machines_SIMS sim old)
set(machines_NO_GPU sim old none)
set(machines_GPU gpu)
set(machines_SIM sim)
set(machines_OLD old)
set(machines_HOLLOW hollow)
set(machines_NONE none)

# Makes a program of the sources, and a test of each TEST in them on each of its machines. `prefix` starts their names.
# Any output fails a test, since the library prints nothing unless asked.
function(add_test_program program prefix)
  add_executable(${program} ${ARGN})
  target_link_libraries(${program} PRIVATE support)
  # So that the library calls the system calls of support/system.cpp.
  set_target_properties(${program} PROPERTIES ENABLE_EXPORTS ON)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  foreach(source IN LISTS ARGN)
    file(STRINGS "${source}" declarations REGEX "^TEST\\(")
    foreach(declaration IN LISTS declarations)
      string(REGEX MATCH "^TEST\\(([a-z0-9_]+), ([A-Z_]+)\\)" readable "${declaration}")
      if(NOT readable OR NOT DEFINED machines_${CMAKE_MATCH_2})
        message(FATAL_ERROR "${source}: cannot read ${declaration}")
      endif()
      set(name ${CMAKE_MATCH_1})
      foreach(machine IN LISTS machines_${CMAKE_MATCH_2})
        add_test(NAME ${machine}.${prefix}${name} COMMAND ${program} ${machine} ${name})
        set_tests_properties(${machine}.${prefix}${name} PROPERTIES
          ENVIRONMENT "${environment_${machine}}" SKIP_RETURN_CODE 77 FAIL_REGULAR_EXPRESSION "." TIMEOUT 90)
      endforeach()
    endforeach()
  endforeach()
endfunction()

foreach(page kv-cache migrating staging troubleshooting weights)
  extract_code(${page})
endforeach()
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_test_program(tests "" ${sources})
target_precompile_headers(tests PRIVATE support/test.hpp)

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(folder IN LISTS folders)
  get_filename_component(folder "${folder}" DIRECTORY)
  add_subdirectory("${folder}")
endforeach()
