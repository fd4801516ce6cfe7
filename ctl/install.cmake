# Builds and installs pinnedctl. It holds its own copy of the library, so it runs from wherever the package is put.
add_custom_target(pinnedctl_build ALL
  COMMAND "${PINNED_CARGO}" build --quiet --locked --package pinnedctl --profile tool
          --target-dir "${PINNED_CARGO_TARGET_DIR}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  COMMENT "Building pinnedctl with cargo"
  VERBATIM)
# Two cargos would only wait for each other's locks.
add_dependencies(pinnedctl_build pinned_build)
install(PROGRAMS "${PINNED_CARGO_TARGET_DIR}/tool/pinnedctl" DESTINATION "${CMAKE_INSTALL_BINDIR}")
