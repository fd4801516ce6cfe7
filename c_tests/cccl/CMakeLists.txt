# pinned/cccl.hpp, against CCCL 3.0, against RMM and the later CCCL that comes with it, and with nvcc.
get_target_property(include_dir pinned::pinned INTERFACE_INCLUDE_DIRECTORIES)
set(name gpu.nvcc_builds_a_kernel_that_uses_the_cccl_resource)
add_test(NAME ${name}
  COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/nvcc.sh" "${include_dir}" $<TARGET_FILE_DIR:pinned::pinned>)
set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)

set(RMM_WHEELS "" CACHE PATH "Holds the folders cccl and rmm of tools.mk. If it is empty, their tests are skipped")
if(NOT RMM_WHEELS)
  foreach(name sim.cccl sim.rmm gpu.cccl gpu.rmm)
    add_test(NAME ${name} COMMAND sh -c "echo 'skipped: RMM_WHEELS is not set' && exit 77")
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
  return()
endif()

set(cuda "${RMM_WHEELS}/cccl/nvidia/cu13")
set(rmm "${RMM_WHEELS}/rmm/librmm")
set(logger "${RMM_WHEELS}/rmm/rapids_logger")

add_test_program(cccl_tests cccl_3_0_ resource.cpp)
target_include_directories(cccl_tests SYSTEM PRIVATE "${cuda}/include/cccl" "${cuda}/include")
target_compile_definitions(cccl_tests PRIVATE LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)

extract_code(rmm)
add_test_program(rmm_tests rmm_ resource.cpp rmm.cpp)
set_target_properties(rmm_tests PROPERTIES UNITY_BUILD ON)
target_include_directories(rmm_tests SYSTEM PRIVATE
  "${rmm}/include/rapids" "${rmm}/include" "${logger}/include" "${cuda}/include")
target_link_libraries(rmm_tests PRIVATE
  "${rmm}/lib64/librmm.so" "${logger}/lib64/librapids_logger.so" "${cuda}/lib/libcudart.so.13")
# GCC 12 sees a fault in device_uvector's constructor once that is inlined, although it is in a system header.
target_compile_options(rmm_tests PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# librmm.so looks for the logger only beside itself, so the program has to load that first.
target_link_options(rmm_tests PRIVATE LINKER:--no-as-needed)
