# Builds and installs pinnedctl. It holds its own copy of the library, so it runs from wherever the package is put.
set(pinnedctl_built "${PROJECT_BINARY_DIR}/built-tool")
add_custom_target(pinnedctl_build ALL
  COMMAND "${CMAKE_COMMAND}" "-DARGUMENTS=build --package pinnedctl --profile tool" -DARTIFACT=pinnedctl
          "-DLINK=${pinnedctl_built}" ${pinned_run_cargo}
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  COMMENT "Building pinnedctl with cargo"
  VERBATIM)
# Two cargos would only wait for each other's locks.
add_dependencies(pinnedctl_build pinned_build)
install(PROGRAMS "${pinnedctl_built}/pinnedctl" DESTINATION "${CMAKE_INSTALL_BINDIR}")
