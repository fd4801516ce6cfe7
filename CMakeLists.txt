# Builds the library with cargo, and offers it as pinned::pinned and pinned::static, here or from an installed package.
cmake_minimum_required(VERSION 3.20)

option(PINNED_DEVELOPER "Add the targets of the tests, the benchmark, the linters and the fuzzers" OFF)
option(PINNED_PREBUILT "Run no cargo: those targets use build/prefix, build/sim and build/rust as they are" OFF)
if(PINNED_PREBUILT)
  project(pinned C)
  find_package(pinned REQUIRED PATHS "${PROJECT_SOURCE_DIR}/build/prefix" NO_DEFAULT_PATH)
  include(cmake/developer.cmake)
  return()
endif()

include(cmake/cargo.cmake)
pinned_read_version(pinned_version)
project(pinned VERSION ${pinned_version} DESCRIPTION "CUDA page-locked host memory: allocation and pools" LANGUAGES C)

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" pinned_is_top_level)
option(PINNED_INSTALL "Install the header, the static library and the package files too" ${pinned_is_top_level})
option(PINNED_PYTHON "Install the Python package with those" ON)
option(PINNED_WHEEL "Install in the layout of the wheel. pyproject.toml sets it" OFF)
set(PINNED_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds")
set(PINNED_ZIG "" CACHE FILEPATH "The zig that links for glibc 2.28. Without it, what is built needs this machine's glibc")

if(PINNED_WHEEL)
  include(cmake/wheel.cmake)
endif()
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cmake/pinned-targets.cmake)

set(pinned_built "${PROJECT_BINARY_DIR}/from-cargo")
set(pinned_lib "${PROJECT_BINARY_DIR}/lib")
if(CMAKE_GENERATOR MATCHES Ninja)
  set(pinned_byproducts BYPRODUCTS "${pinned_lib}/libpinned.so.0" "${pinned_lib}/libpinned.a")
endif()

# Cargo knows what is out of date, so it always runs. Leaving out the rlib lets it optimise across crates.
pinned_cargo_command(pinned_cargo rustc --lib --release --crate-type cdylib,staticlib --features c-library SHIPPED
  COPY libpinned.so "${pinned_built}/libpinned.so" libpinned.a "${pinned_built}/libpinned.a")
add_custom_target(pinned_build ALL
  COMMAND ${pinned_cargo}
  COMMAND "${CMAKE_COMMAND}" "-DFROM=${pinned_built}" "-DTO=${pinned_lib}" "-DNM=${CMAKE_NM}" "-DLD=${CMAKE_LINKER}"
          "-DOBJCOPY=${CMAKE_OBJCOPY}" "-DAR=${CMAKE_AR}" -P "${PROJECT_SOURCE_DIR}/cmake/stage-libraries.cmake"
  ${pinned_byproducts}
  COMMENT "Building pinned with cargo"
  VERBATIM)

pinned_add_targets("${PROJECT_SOURCE_DIR}/include" "${pinned_lib}" GLOBAL)
add_dependencies(pinned::pinned pinned_build)
add_dependencies(pinned::static pinned_build)

# A parent project's installed programs need the shared library, whatever else it installs.
install(PROGRAMS "${pinned_lib}/libpinned.so.0" DESTINATION "${CMAKE_INSTALL_LIBDIR}")

if(PINNED_INSTALL)
  set(pinned_package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/pinned")
  configure_package_config_file(cmake/pinned-config.cmake.in pinned-config.cmake
    INSTALL_DESTINATION "${pinned_package_dir}" PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
  write_basic_package_version_file(pinned-config-version.cmake COMPATIBILITY AnyNewerVersion)
  file(RELATIVE_PATH pinned_pc_to_include "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
  configure_file(cmake/pinned.pc.in pinned.pc @ONLY)

  install(DIRECTORY include/ DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  install(FILES "${pinned_lib}/libpinned.a" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
  install(FILES "${PROJECT_BINARY_DIR}/pinned-config.cmake" "${PROJECT_BINARY_DIR}/pinned-config-version.cmake"
    cmake/pinned-targets.cmake DESTINATION "${pinned_package_dir}")
  install(FILES "${PROJECT_BINARY_DIR}/pinned.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
  if(PINNED_WHEEL)
    # A wheel cannot hold a link, and a second copy would have pools of its own. This is a linker script.
    file(CONFIGURE OUTPUT libpinned.so CONTENT "INPUT(libpinned.so.0)\n")
    install(FILES "${PROJECT_BINARY_DIR}/libpinned.so" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
  else()
    install(FILES "${pinned_lib}/libpinned.so" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
    install(FILES LICENSE-APACHE LICENSE-MIT DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/pinned")
  endif()
  include(tools/pinnedctl/install.cmake)
  include(preload/install.cmake)
  if(PINNED_PYTHON)
    include(python/install.cmake)
  endif()
endif()

if(PINNED_DEVELOPER)
  include(cmake/developer.cmake)
endif()
