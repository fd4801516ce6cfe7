# Every way of getting and linking the library.
set(ARCHIVE "" CACHE FILEPATH "The archive that `make dist` made")
set(WHEEL "" CACHE FILEPATH "The wheel that `make dist` made. If it is not there, its tests are skipped")
set(SDIST "" CACHE FILEPATH "The source distribution that `make dist` made")
set(CARGO_TARGET_DIR "" CACHE PATH "Where cargo has built the library before")
set(ZIG "" CACHE FILEPATH "The zig that linked it")
option(SLOW_PACKAGES "Add the tests that build the whole package anew, with pip and with Conan" OFF)

foreach(kind pinned static)
  add_executable(c99_${kind} c99.c)
  target_link_libraries(c99_${kind} PRIVATE pinned::${kind})
  add_tests(NAMES c99_links_${kind} MACHINES package COMMAND ${emulator} $<TARGET_FILE:c99_${kind}>)
endforeach()

set(variables "SOURCE=${source_root}" "LIB=$<TARGET_FILE_DIR:pinned::pinned>" "INCLUDE=${include_dir}" "ARCHIVE=${ARCHIVE}"
  "WHEEL=${WHEEL}" "SDIST=${SDIST}" "CC=${CMAKE_C_COMPILER}" "CMAKE=${CMAKE_COMMAND}" "ARCH=${CMAKE_SYSTEM_PROCESSOR}"
  "ZIG=${ZIG}" "ZIG_GLOBAL_CACHE_DIR=${CARGO_TARGET_DIR}/zig" "TOOLS=${TOOLS_DIR}" "TESTS=$<TARGET_FILE:tests>")

function(add_shipping_test way)
  add_tests(NAMES ${way}_runs_the_main_job MACHINES ${ARGN}
    COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/shipping.sh" <MACHINE> ${way}
    ENVIRONMENT ${variables} PROPERTIES TIMEOUT 1800 COST 100)
endfunction()

add_shell_checks(old_glibc.sh ENVIRONMENT ${variables})
if(emulator)
  list(JOIN emulator " " command)
  list(APPEND variables "EMULATOR=${command}" "TOOLCHAIN=${CMAKE_TOOLCHAIN_FILE}")
  add_shipping_test(the_cross_built_archive sim)
  return()
endif()

foreach(script checks.sh building.sh)
  add_shell_checks(${script} ENVIRONMENT ${variables} "CARGO_TARGET_DIR=${CARGO_TARGET_DIR}")
endforeach()
add_shipping_test(the_archive sim gpu)
add_shipping_test(the_wheel sim gpu)
add_shipping_test(fetch_content sim)
if(SLOW_PACKAGES)
  set(label slow-package)
  foreach(way a_cargo_git_dependency pip_from_a_git_url pip_from_the_sdist conan_shared conan_static)
    add_shipping_test(${way} sim)
  endforeach()
endif()
