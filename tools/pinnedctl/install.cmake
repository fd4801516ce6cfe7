# Builds and installs pinnedctl. It holds its own copy of the library, so it runs from wherever the package is put.
file(RELATIVE_PATH pinned_bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
pinned_cargo_command(pinned_cargo build --package pinnedctl --profile tool ENVIRONMENT "PINNED_BIN_TO_LIB=${pinned_bin_to_lib}"
  COPY pinnedctl "${pinned_built}/pinnedctl")
add_custom_target(pinnedctl_build ALL COMMAND ${pinned_cargo} COMMENT "Building pinnedctl with cargo" VERBATIM)
# Two cargos would only wait for each other's locks.
add_dependencies(pinnedctl_build pinned_build)
install(PROGRAMS "${pinned_built}/pinnedctl" DESTINATION "${CMAKE_INSTALL_BINDIR}")
