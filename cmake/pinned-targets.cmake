# Defines pinned::pinned and pinned::static, for the build tree and for the installed package alike.
function(pinned_add_targets include_dir lib_dir)
  add_library(pinned::pinned SHARED IMPORTED ${ARGN})
  set_target_properties(pinned::pinned PROPERTIES
    IMPORTED_LOCATION "${lib_dir}/libpinned.so.0"
    IMPORTED_SONAME libpinned.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}")

  # nodelete: threads run our destructors when they end, which may be after a dlclose of whatever links this.
  add_library(pinned::static STATIC IMPORTED ${ARGN})
  set_target_properties(pinned::static PROPERTIES
    IMPORTED_LOCATION "${lib_dir}/libpinned.a"
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m"
    INTERFACE_LINK_OPTIONS "LINKER:-z,nodelete")
endfunction()
