# A project that builds the library from source, with add_subdirectory or FetchContent as WAY says.
cmake_minimum_required(VERSION 3.20)
project(embedded C)

if(WAY STREQUAL "fetch")
  include(FetchContent)
  FetchContent_Declare(pinned SOURCE_DIR "${SOURCE}")
  FetchContent_MakeAvailable(pinned)
else()
  add_subdirectory("${SOURCE}" pinned EXCLUDE_FROM_ALL)
endif()

foreach(kind pinned static)
  add_executable(uses_${kind} ../c99.c)
  target_link_libraries(uses_${kind} PRIVATE pinned::${kind})
endforeach()
