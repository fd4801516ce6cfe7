cmake_minimum_required(VERSION 3.20)
project(pinned_bench CXX)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Werror)

find_package(pinned REQUIRED)
find_package(Threads REQUIRED)

add_executable(bench main.cpp rows.cpp busy.cpp growth.cpp region.cpp copies.cpp files.cpp scatter.cpp blocks.cpp)
target_sources(bench PRIVATE strided.cpp shared.cpp checkpoint.cpp serving.cpp)
target_compile_definitions(bench PRIVATE BENCH_SOURCE="${PROJECT_SOURCE_DIR}")
target_include_directories(bench PRIVATE ../examples)
target_link_libraries(bench PRIVATE pinned::pinned Threads::Threads ${CMAKE_DL_LIBS})

# PyTorch is a peer if python3 has a CUDA build of it, and the toolkit's headers are here.
execute_process(COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(CUDAToolkit QUIET)
if(EXISTS "${torch}/lib/libtorch_cuda.so" AND CUDAToolkit_FOUND)
  target_sources(bench PRIVATE torch_peer.cpp)
  target_compile_definitions(bench PRIVATE WITH_TORCH)
  target_include_directories(bench SYSTEM PRIVATE "${torch}/include" ${CUDAToolkit_INCLUDE_DIRS})
  target_link_directories(bench PRIVATE "${torch}/lib")
  # libtorch_cuda registers its allocator when it is loaded, so it must stay though nothing names it.
  target_link_options(bench PRIVATE LINKER:--no-as-needed LINKER:--allow-shlib-undefined)
  target_link_libraries(bench PRIVATE torch_cpu torch_cuda c10 c10_cuda)
else()
  message(NOTICE "No CUDA build of PyTorch was found, so the benchmark leaves that peer out.")
endif()
