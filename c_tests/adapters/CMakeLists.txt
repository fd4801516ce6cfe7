# The PyTorch adapter, against PyTorch's headers, its libc10.so and a stand-in for the rest.
if(NOT torch_dir)
  add_skipped_test(torch_adapter_needs_the_headers_of_pytorch "there is no PyTorch" sim)
  return()
endif()

# It is named and placed so that the Python package can link its adapter against it too.
set(stand_in "${CMAKE_CURRENT_BINARY_DIR}/stand_in/torch")
file(MAKE_DIRECTORY "${stand_in}/lib")
file(CREATE_LINK "${torch_dir}/include" "${stand_in}/include" SYMBOLIC)
file(CREATE_LINK "${torch_dir}/lib/libc10.so" "${stand_in}/lib/libc10.so" SYMBOLIC)
add_library(torch_stand_in SHARED stand_in.cpp)
set_target_properties(torch_stand_in PROPERTIES
  OUTPUT_NAME torch_cpu LIBRARY_OUTPUT_DIRECTORY "${stand_in}/lib" TORCH_FOLDER "${stand_in}")
target_include_directories(torch_stand_in SYSTEM PUBLIC "${torch_dir}/include")
target_link_libraries(torch_stand_in PUBLIC "${torch_dir}/lib/libc10.so")
target_compile_features(torch_stand_in PUBLIC cxx_std_20)

add_test_program(torch_tests torch_ torch_allocator.cpp torch_graph_pools.cpp torch_hooks.cpp torch_streams.cpp)
target_link_libraries(torch_tests PRIVATE torch_stand_in)
# PyTorch's headers take longer to compile than the tests do.
set_target_properties(torch_tests PROPERTIES UNITY_BUILD ON)

# The adapter still compiles against the oldest PyTorch that it takes, as C++17.
if(oldest_torch_dir)
  add_library(torch_oldest OBJECT "${source_root}/python/pinned/_shim.cpp")
  target_include_directories(torch_oldest SYSTEM PRIVATE "${oldest_torch_dir}/include")
  target_link_libraries(torch_oldest PRIVATE pinned::pinned)
  target_compile_options(torch_oldest PRIVATE -O0)
endif()
