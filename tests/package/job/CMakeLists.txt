# A project that finds the installed package, or fetches the source if REPOSITORY names it.
cmake_minimum_required(VERSION 3.20)
project(job CXX)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Werror)

if(REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(pinned GIT_REPOSITORY "${REPOSITORY}" GIT_TAG main)
  FetchContent_MakeAvailable(pinned)
else()
  find_package(pinned REQUIRED)
endif()

set(KINDS pinned static CACHE STRING "The targets that a job is linked with")
foreach(kind IN LISTS KINDS)
  add_executable(job_${kind} job.cpp)
  target_link_libraries(job_${kind} PRIVATE pinned::${kind} ${CMAKE_DL_LIBS})
endforeach()
