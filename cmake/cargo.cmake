# Finds cargo, and makes the commands that run it.
find_program(PINNED_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
if(NOT PINNED_CARGO)
  message(FATAL_ERROR "Building pinned needs cargo. Install Rust, or use an installed package with find_package(pinned).")
endif()

# Sets `result` to the numbers of the crate's version.
function(pinned_read_version result)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Cargo.toml)
  execute_process(COMMAND "${PINNED_CARGO}" metadata --no-deps --format-version 1
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" OUTPUT_VARIABLE metadata COMMAND_ERROR_IS_FATAL ANY)
  string(JSON count LENGTH "${metadata}" packages)
  math(EXPR last "${count} - 1")
  foreach(index RANGE ${last})
    string(JSON name GET "${metadata}" packages ${index} name)
    if(name STREQUAL "pinned")
      string(JSON version GET "${metadata}" packages ${index} version)
      string(REGEX MATCH "^[0-9.]+" numbers "${version}")
      set(${result} ${numbers} PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# Sets `result` to the variables with which cargo builds for CMake's target machine, where that is not this one.
function(pinned_cross_environment result)
  set(${result} "" PARENT_SCOPE)
  if(NOT CMAKE_CROSSCOMPILING)
    return()
  endif()
  set(target "$ENV{CARGO_BUILD_TARGET}")
  if(NOT target)
    set(target "${CMAKE_SYSTEM_PROCESSOR}-unknown-linux-gnu")
  endif()
  string(MAKE_C_IDENTIFIER "CARGO_TARGET_${target}" setting)
  string(TOUPPER ${setting} setting)
  set(flags "")
  if(CMAKE_SYSROOT)
    string(APPEND flags " -Clink-arg=--sysroot=${CMAKE_SYSROOT}")
  endif()
  if(CMAKE_C_COMPILER_TARGET AND CMAKE_C_COMPILE_OPTIONS_TARGET)
    string(APPEND flags " -Clink-arg=--target=${CMAKE_C_COMPILER_TARGET}")
  endif()
  set(variables "CARGO_BUILD_TARGET=${target}" "${setting}_LINKER=${CMAKE_C_COMPILER}")
  if(flags)
    list(APPEND variables "${setting}_RUSTFLAGS=${flags}")
  endif()
  set(${result} ${variables} PARENT_SCOPE)
endfunction()

# Sets `result` to the variables that link-for-old-glibc.sh reads.
function(pinned_zig_environment result)
  execute_process(COMMAND "${CMAKE_C_COMPILER}" -print-file-name=libgcc_s.so.1
    OUTPUT_VARIABLE libgcc_s OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(cache "${PINNED_CARGO_TARGET_DIR}/zig")
  set(${result} "PINNED_ZIG=${PINNED_ZIG}" "PINNED_ZIG_TARGET=${CMAKE_SYSTEM_PROCESSOR}-linux-gnu.2.28"
    "PINNED_LIBGCC_S=${libgcc_s}" "PINNED_OBJCOPY=${CMAKE_OBJCOPY}"
    "ZIG_GLOBAL_CACHE_DIR=${cache}" "ZIG_LOCAL_CACHE_DIR=${cache}" PARENT_SCOPE)
endfunction()

# pinned_cargo_command(result SUBCOMMAND [ARGUMENT...] [SHIPPED] [TARGET_DIR folder] [ENVIRONMENT NAME=VALUE...]
#                      COPY artifact destination [artifact destination...])
#
# Sets `result` to a command that runs cargo and copies what it built. An artifact is a program's name, or a library's
# file name. With PINNED_ZIG, what is SHIPPED is linked for glibc 2.28. Its subcommand has to be `rustc`, which changes
# the linker of the last crate alone, so that all builds share the dependencies.
function(pinned_cargo_command result subcommand)
  cmake_parse_arguments(PARSE_ARGV 2 arg SHIPPED TARGET_DIR "ENVIRONMENT;COPY")
  if(NOT arg_TARGET_DIR)
    set(arg_TARGET_DIR "${PINNED_CARGO_TARGET_DIR}")
  endif()
  pinned_cross_environment(cross_environment)
  set(zig_environment "")
  set(linker "")
  if(arg_SHIPPED AND PINNED_ZIG)
    pinned_zig_environment(zig_environment)
    set(linker "${PROJECT_SOURCE_DIR}/cmake/link-for-old-glibc.sh")
  endif()
  set(artifacts "")
  set(destinations "")
  while(arg_COPY)
    list(POP_FRONT arg_COPY artifact destination)
    list(APPEND artifacts ${artifact})
    list(APPEND destinations "-DDESTINATION_${artifact}=${destination}")
  endwhile()
  list(JOIN artifacts " " artifacts)
  list(JOIN arg_UNPARSED_ARGUMENTS " " arguments)
  set(${result} "${CMAKE_COMMAND}" -E env ${cross_environment} ${zig_environment} ${arg_ENVIRONMENT}
    "${CMAKE_COMMAND}" "-DCARGO=${PINNED_CARGO}" "-DSUBCOMMAND=${subcommand}" "-DARGUMENTS=${arguments}"
    "-DSOURCE_DIR=${PROJECT_SOURCE_DIR}" "-DTARGET_DIR=${arg_TARGET_DIR}" "-DARTIFACTS=${artifacts}" ${destinations}
    "-DLINKER=${linker}" -P "${PROJECT_SOURCE_DIR}/cmake/run-cargo.cmake" PARENT_SCOPE)
endfunction()
