# A project that builds the library from source.
cmake_minimum_required(VERSION 3.20)
project(embedded C)

add_subdirectory("${SOURCE}" pinned EXCLUDE_FROM_ALL)

foreach(kind pinned static)
  add_executable(uses_${kind} ../c99.c)
  target_link_libraries(uses_${kind} PRIVATE pinned::${kind})
endforeach()
