# Builds and installs pinnedctl. It holds its own copy of the library, so it runs from wherever the package is put.
file(RELATIVE_PATH pinned_bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
pinned_cargo_command(pinned_cargo rustc --package pinnedctl --bin pinnedctl --profile tool SHIPPED
  ENVIRONMENT "PINNED_BIN_TO_LIB=${pinned_bin_to_lib}" COPY pinnedctl "${pinned_built}/pinnedctl")
add_custom_target(pinnedctl_build ALL COMMAND ${pinned_cargo} COMMENT "Building pinnedctl with cargo" VERBATIM)
# Two cargos would only wait for each other's locks.
add_dependencies(pinnedctl_build pinned_build)
# The wheel has no launcher for it: Python would change the signals and the variables that `pinnedctl run` hands on.
install(PROGRAMS "${pinned_built}/pinnedctl"
  DESTINATION "$<IF:$<BOOL:${PINNED_WHEEL}>,${SKBUILD_SCRIPTS_DIR},${CMAKE_INSTALL_BINDIR}>")
