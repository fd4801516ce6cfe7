# The C and C++ tests. They are part of the project in tests/, which defines add_tests() and add_test_program().
file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(support OBJECT ${support})
target_include_directories(support PUBLIC . "${source_root}/examples")
target_link_libraries(support PUBLIC pinned::pinned Threads::Threads ${CMAKE_DL_LIBS})

add_library(hollow_driver SHARED support/hollow_driver.c)
set_target_properties(hollow_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY hollow)

file(GLOB sources CONFIGURE_DEPENDS copy/*.cpp diagnostics/*.cpp interface/*.cpp limits/*.cpp memory/*.cpp pool/*.cpp stream/*.cpp)
add_test_program(tests "" ${sources})
target_precompile_headers(tests PRIVATE support/test.hpp)
if(CHECKER STREQUAL "asan")
  # Optimising the instrumented tests takes longer than running them. Their loops over memory are in `support`.
  target_compile_options(tests PRIVATE -O0)
endif()

# It links neither library: it opens the shared one, and a plug-in that holds the static one.
add_executable(unload support/unload.c)
target_link_libraries(unload PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
add_library(plugin MODULE support/plugin.c)
target_link_libraries(plugin PRIVATE pinned::static)
foreach(library pinned::pinned plugin)
  string(REPLACE "pinned::pinned" "shared_library" name ${library})
  add_tests(NAMES a_thread_outlives_dlclose_of_the_${name} MACHINES sim
    COMMAND ${launcher} $<TARGET_FILE:unload> $<TARGET_FILE:${library}> PROPERTIES FAIL_REGULAR_EXPRESSION .)
endforeach()
add_library(spare_plugin MODULE support/spare_plugin.c)
target_link_libraries(spare_plugin PRIVATE pinned::pinned)
add_tests(NAMES a_plugins_constructor_may_use_a_pool_with_a_spare MACHINES sim
  COMMAND ${launcher} $<TARGET_FILE:unload> $<TARGET_FILE:spare_plugin> PROPERTIES FAIL_REGULAR_EXPRESSION .)

if(ONLY_C_API)
  return()
endif()
add_subdirectory(cpp)
if(CHECKER)
  return()
endif()
foreach(folder abi bookkeeping conformance manual preload)
  add_subdirectory(${folder})
endforeach()
if(FRAMEWORKS)
  set(label framework)
  add_subdirectory(adapters)
  add_subdirectory(cccl)
endif()
