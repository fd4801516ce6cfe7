# Builds the native module, and installs the Python package in LIBDIR/python, or as the root of the wheel.
pinned_cargo_command(pinned_cargo rustc --package pinned-python --release SHIPPED
  COPY libpinned_python.so "${pinned_built}/_native.abi3.so")
add_custom_target(pinned_python_build ALL COMMAND ${pinned_cargo} COMMENT "Building the Python module with cargo" VERBATIM)
# Two cargos would only wait for each other's locks.
add_dependencies(pinned_python_build pinned_preload_build)

if(PINNED_WHEEL)
  set(pinned_python_dir .)
else()
  set(pinned_python_dir "${CMAKE_INSTALL_LIBDIR}/python/pinned")
endif()

# _paths.py reads the ways from the package's folder to the libraries and to the headers.
cmake_path(ABSOLUTE_PATH pinned_python_dir BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}" OUTPUT_VARIABLE pinned_python_full_dir)
file(RELATIVE_PATH pinned_python_to_lib "${pinned_python_full_dir}" "${CMAKE_INSTALL_FULL_LIBDIR}")
file(RELATIVE_PATH pinned_python_to_include "${pinned_python_full_dir}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/python/folders.txt"
  CONTENT "${pinned_python_to_lib}\n${pinned_python_to_include}\n")

install(DIRECTORY "${CMAKE_CURRENT_LIST_DIR}/pinned/" DESTINATION "${pinned_python_dir}" PATTERN __pycache__ EXCLUDE)
install(FILES "${PROJECT_BINARY_DIR}/python/folders.txt" DESTINATION "${pinned_python_dir}")
install(PROGRAMS "${pinned_built}/_native.abi3.so" DESTINATION "${pinned_python_dir}")
