# pinned/cccl.hpp, against CCCL 3.0, against RMM and the later CCCL that comes with it, and with nvcc.
add_tests(NAMES nvcc_builds_a_kernel_that_uses_the_cccl_resource MACHINES gpu PROPERTIES TIMEOUT 300
  COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/nvcc.sh" "${include_dir}" $<TARGET_FILE_DIR:pinned::pinned>)

if(NOT rmm_dir)
  add_skipped_test(cccl "there is no CCCL" sim gpu)
  add_skipped_test(rmm "there is no RMM" sim gpu)
  return()
endif()
set(rmm "${rmm_dir}/librmm")
set(logger "${rmm_dir}/rapids_logger")

add_test_program(cccl_tests cccl_3_0_ resource.cpp)
target_include_directories(cccl_tests SYSTEM PRIVATE "${cuda_dir}/include/cccl" "${cuda_dir}/include")
target_compile_definitions(cccl_tests PRIVATE LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)

add_test_program(rmm_tests rmm_ resource.cpp rmm.cpp)
set_target_properties(rmm_tests PROPERTIES UNITY_BUILD ON)
target_include_directories(rmm_tests SYSTEM PRIVATE
  "${rmm}/include/rapids" "${rmm}/include" "${logger}/include" "${cuda_dir}/include")
target_link_libraries(rmm_tests PRIVATE
  "${rmm}/lib64/librmm.so" "${logger}/lib64/librapids_logger.so" "${cuda_dir}/lib/libcudart.so.13")
# GCC 12 sees a fault in device_uvector's constructor once that is inlined, although it is in a system header.
target_compile_options(rmm_tests PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# librmm.so looks for the logger only beside itself, so the program has to load that first.
target_link_options(rmm_tests PRIVATE LINKER:--no-as-needed)
