add_test_program(conformance_basics "" basics.cpp)

if(NOT FRAMEWORKS)
  return()
endif()
set(label framework)

# Compares our memory with cudaHostAlloc's on a real GPU. It needs CUDA 13's headers and runtime, but no nvcc.
find_library(cudart libcudart.so.13 NO_DEFAULT_PATH PATH_SUFFIXES lib lib64 PATHS ${cuda_dir} ENV CUDA_HOME /usr/local/cuda)
if(NOT cudart)
  add_skipped_test(conformance "there is no CUDA 13 runtime" gpu)
  return()
endif()

get_filename_component(cuda_lib "${cudart}" DIRECTORY)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/basics.cpp$")
add_executable(conformance ${sources})
set_target_properties(conformance PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(conformance PRIVATE "${source_root}/examples")
target_include_directories(conformance SYSTEM PRIVATE "${cuda_lib}/../include")
target_link_libraries(conformance PRIVATE pinned::pinned "${cudart}" ${CMAKE_DL_LIBS})
add_tests(LIST $<TARGET_FILE:conformance> --list MACHINES gpu PREFIX conformance_of_ COMMAND $<TARGET_FILE:conformance> <NAME>)
