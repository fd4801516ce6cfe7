cmake_minimum_required(VERSION 3.20)
project(pinned_examples CXX)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Werror)

find_package(pinned REQUIRED)

add_executable(demo demo.cpp demo_copies.cpp)
target_link_libraries(demo PRIVATE pinned::pinned ${CMAKE_DL_LIBS})

add_executable(nixl_transfer nixl_transfer.cpp)
target_link_libraries(nixl_transfer PRIVATE pinned::pinned ${CMAKE_DL_LIBS})

add_executable(load_safetensors load_safetensors.cpp)
target_link_libraries(load_safetensors PRIVATE pinned::pinned ${CMAKE_DL_LIBS})
