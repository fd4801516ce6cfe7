# A project that gets the library from Conan.
cmake_minimum_required(VERSION 3.20)
project(consumer C)

find_package(pinned REQUIRED)
add_executable(consumer ../c99.c)
target_link_libraries(consumer PRIVATE pinned::pinned)
