# Packs the folder PREFIX as TO/NAME.tar.gz, with its SHA-256 beside it. The same files always give the same archive.
set(time 0)
if(NOT "$ENV{SOURCE_DATE_EPOCH}" STREQUAL "")
  set(time "$ENV{SOURCE_DATE_EPOCH}")
endif()

set(archive "${TO}/${NAME}.tar.gz")
file(MAKE_DIRECTORY "${TO}")
execute_process(
  COMMAND tar --create --gzip --file "${archive}" --directory "${PREFIX}" --transform "s|^\\.|${NAME}|S"
          --exclude __pycache__ --sort=name --owner=0 --group=0 --numeric-owner --mode=go=rX "--mtime=@${time}" .
  COMMAND_ERROR_IS_FATAL ANY)
file(SHA256 "${archive}" sum)
file(WRITE "${archive}.sha256" "${sum}  ${NAME}.tar.gz\n")
message(STATUS "Made ${archive}")
