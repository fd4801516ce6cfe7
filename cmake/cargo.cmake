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

# pinned_cargo_command(result SUBCOMMAND [ARGUMENT...] [TARGET_DIR folder] [ENVIRONMENT NAME=VALUE...]
#                      COPY artifact destination [artifact destination...])
#
# Sets `result` to a command that runs cargo and copies what it built. An artifact is a program's name, or a library's
# file name.
function(pinned_cargo_command result subcommand)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" TARGET_DIR "ENVIRONMENT;COPY")
  if(NOT arg_TARGET_DIR)
    set(arg_TARGET_DIR "${PINNED_CARGO_TARGET_DIR}")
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
  set(${result} "${CMAKE_COMMAND}" -E env ${arg_ENVIRONMENT}
    "${CMAKE_COMMAND}" "-DCARGO=${PINNED_CARGO}" "-DSUBCOMMAND=${subcommand}" "-DARGUMENTS=${arguments}"
    "-DSOURCE_DIR=${PROJECT_SOURCE_DIR}" "-DTARGET_DIR=${arg_TARGET_DIR}" "-DARTIFACTS=${artifacts}" ${destinations}
    -P "${PROJECT_SOURCE_DIR}/cmake/run-cargo.cmake" PARENT_SCOPE)
endfunction()
