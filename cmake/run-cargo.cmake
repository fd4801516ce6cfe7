# Runs cargo for pinned_cargo_command(), and copies each of ARTIFACTS to its DESTINATION_<artifact>.
#
# Only cargo's messages tell where an artifact is: CARGO_BUILD_TARGET, or build.target in a configuration file, moves it.
cmake_minimum_required(VERSION 3.20)
separate_arguments(arguments UNIX_COMMAND "${ARGUMENTS}")
separate_arguments(artifacts UNIX_COMMAND "${ARTIFACTS}")
if(LINKER)
  list(APPEND arguments -- "-Clinker=${LINKER}")
endif()

# It runs in the source folder, where it finds .cargo/config.toml.
execute_process(
  COMMAND "${CARGO}" ${SUBCOMMAND} --quiet --locked --target-dir "${TARGET_DIR}" --message-format=json-render-diagnostics
          ${arguments}
  WORKING_DIRECTORY "${SOURCE_DIR}" OUTPUT_VARIABLE messages COMMAND_ERROR_IS_FATAL ANY)

# Each line is a JSON object. The lines cannot be a CMake list, since they have brackets and semicolons.
while(messages MATCHES "^([^\n]*)\n(.*)$")
  set(line "${CMAKE_MATCH_1}")
  set(messages "${CMAKE_MATCH_2}")
  string(JSON reason ERROR_VARIABLE is_not_json GET "${line}" reason)
  if(NOT reason STREQUAL "compiler-artifact")
    continue()
  endif()

  string(JSON program GET "${line}" executable)
  if(program)
    string(JSON name GET "${line}" target name)
    list(APPEND paths_of_${name} "${program}")
    continue()
  endif()
  string(JSON count LENGTH "${line}" filenames)
  math(EXPR last "${count} - 1")
  foreach(index RANGE ${last})
    string(JSON path GET "${line}" filenames ${index})
    cmake_path(GET path FILENAME name)
    list(APPEND paths_of_${name} "${path}")
  endforeach()
endwhile()

foreach(name IN LISTS artifacts)
  list(LENGTH paths_of_${name} count)
  if(NOT count EQUAL 1)
    message(FATAL_ERROR "Cargo built ${name} ${count} times. Set CARGO_BUILD_TARGET to one target with shared libraries.")
  endif()
  cmake_path(GET DESTINATION_${name} PARENT_PATH folder)
  file(MAKE_DIRECTORY "${folder}")
  execute_process(COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${paths_of_${name}}" "${DESTINATION_${name}}"
    COMMAND_ERROR_IS_FATAL ANY)
endforeach()
