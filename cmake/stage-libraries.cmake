# Turns cargo's output in FROM into the libraries that we ship, in TO.
#
# Cargo's archive exposes the whole Rust runtime, which collides with that of any other Rust library in the program. Ours
# is one object in which only the shared library's exports are global.

file(SHA256 "${FROM}/libpinned.a" static_sum)
file(SHA256 "${FROM}/libpinned.so" shared_sum)
set(wanted "${static_sum} ${shared_sum}")
if(EXISTS "${TO}/staged" AND EXISTS "${TO}/libpinned.a" AND EXISTS "${TO}/libpinned.so.0")
  file(READ "${TO}/staged" staged)
  if(staged STREQUAL wanted)
    return()
  endif()
endif()

function(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY "${TO}" COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE "${TO}")
file(MAKE_DIRECTORY "${TO}")
run("${CMAKE_COMMAND}" -E copy "${FROM}/libpinned.so" libpinned.so.0)
file(CREATE_LINK libpinned.so.0 "${TO}/libpinned.so" SYMBOLIC)

execute_process(COMMAND "${NM}" --dynamic --defined-only --format=posix "${FROM}/libpinned.so"
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "pinned_[^ ]+" exports "${symbols}")
list(TRANSFORM exports PREPEND --undefined=)
run("${LD}" -r --gc-sections ${exports} "${FROM}/libpinned.a" -o pinned.o)
run("${OBJCOPY}" --wildcard "--keep-global-symbol=pinned_*" -R .llvmbc -R .llvmcmd --strip-debug pinned.o)
# The linker would drop a section group that another Rust library also has, and with it our now private symbols.
run("${OBJCOPY}" -R .group pinned.o)
run("${AR}" rcs libpinned.a pinned.o)
file(REMOVE "${TO}/pinned.o")
file(WRITE "${TO}/staged" "${wanted}")
