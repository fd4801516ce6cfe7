# Builds the native module, and installs the Python package beside the library, in LIBDIR/python.
pinned_cargo_command(pinned_cargo build --package pinned-python --release
  COPY libpinned_python.so "${pinned_built}/_native.abi3.so")
add_custom_target(pinned_python_build ALL COMMAND ${pinned_cargo} COMMENT "Building the Python module with cargo" VERBATIM)
# Two cargos would only wait for each other's locks.
add_dependencies(pinned_python_build pinned_preload_build)

# The package is told the way from its folder to the headers.
set(pinned_python_dir "${CMAKE_INSTALL_LIBDIR}/python")
file(RELATIVE_PATH pinned_python_to_include
  "${CMAKE_INSTALL_FULL_LIBDIR}/python/pinned" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/python/headers.txt" CONTENT "${pinned_python_to_include}\n")

install(DIRECTORY "${CMAKE_CURRENT_LIST_DIR}/pinned" DESTINATION "${pinned_python_dir}" PATTERN __pycache__ EXCLUDE)
install(FILES "${PROJECT_BINARY_DIR}/python/headers.txt" DESTINATION "${pinned_python_dir}/pinned")
install(PROGRAMS "${pinned_built}/_native.abi3.so" DESTINATION "${pinned_python_dir}/pinned")
