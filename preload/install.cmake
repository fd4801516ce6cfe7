# Builds and installs the preload library, beside the shared library that it opens.
pinned_cargo_command(pinned_cargo rustc --package pinned-preload --release SHIPPED
  COPY libpinned_preload.so "${pinned_built}/libpinned_preload.so")
add_custom_target(pinned_preload_build ALL COMMAND ${pinned_cargo} COMMENT "Building the preload library with cargo" VERBATIM)
# Two cargos would only wait for each other's locks.
add_dependencies(pinned_preload_build pinnedctl_build)
install(PROGRAMS "${pinned_built}/libpinned_preload.so" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
