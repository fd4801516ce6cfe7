# Runs CARGO with ARGUMENTS in TARGET_DIR, and makes LINK a symbolic link to the folder in which it put ARTIFACT.
#
# Only cargo knows that folder: CARGO_BUILD_TARGET, or build.target in any of its configuration files, moves it.

separate_arguments(arguments UNIX_COMMAND "${ARGUMENTS}")
execute_process(
  COMMAND "${CARGO}" ${arguments} --quiet --locked --target-dir "${TARGET_DIR}" --message-format=json-render-diagnostics
  OUTPUT_VARIABLE messages COMMAND_ERROR_IS_FATAL ANY)

string(REGEX MATCHALL "\"/[^\"]*/${ARTIFACT}\"" folders "${messages}")
list(TRANSFORM folders REPLACE "^\"(.*)/[^/]*$" "\\1")
list(REMOVE_DUPLICATES folders)
list(LENGTH folders count)
if(NOT count EQUAL 1)
  message(FATAL_ERROR "Cargo built ${ARTIFACT} ${count} times. Set CARGO_BUILD_TARGET to one target with shared libraries.")
endif()
file(CREATE_LINK "${folders}" "${LINK}" SYMBOLIC)
