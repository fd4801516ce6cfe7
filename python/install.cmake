# Installs the Python package beside the library, in LIBDIR/python, and tells it the way from there to the headers.
set(pinned_python_dir "${CMAKE_INSTALL_LIBDIR}/python")
file(RELATIVE_PATH pinned_python_to_include
  "${CMAKE_INSTALL_FULL_LIBDIR}/python/pinned" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/python/headers.txt" CONTENT "${pinned_python_to_include}\n")

install(DIRECTORY "${CMAKE_CURRENT_LIST_DIR}/pinned" DESTINATION "${pinned_python_dir}" PATTERN __pycache__ EXCLUDE)
install(FILES "${PROJECT_BINARY_DIR}/python/headers.txt" DESTINATION "${pinned_python_dir}/pinned")
