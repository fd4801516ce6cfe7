# Configure with -DCMAKE_PREFIX_PATH="PINNED_PREFIX;$(python3 -c 'import torch; print(torch.utils.cmake_prefix_path)')"
cmake_minimum_required(VERSION 3.20)
project(pinned_torch_example CXX)

find_package(pinned REQUIRED)
find_package(Torch 2.11 REQUIRED)
add_executable(feed feed.cpp)
target_link_libraries(feed PRIVATE pinned::pinned ${TORCH_LIBRARIES} ${CMAKE_DL_LIBS})
target_compile_options(feed PRIVATE -Wall -Wextra -Werror)
