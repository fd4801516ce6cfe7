# Finds the frameworks. The tests of one that is missing are reported as skipped.

set(nixl_libraries nixl/.nixl_cu12.mesonpy.libs)
set(roots "${TOOLS_DIR}")
if(PREBUILT)
  execute_process(COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').origin)"
    OUTPUT_VARIABLE torch_dir ERROR_QUIET)
  get_filename_component(torch_dir "${torch_dir}" DIRECTORY)
  list(APPEND roots "${source_root}/build" "${source_root}/build/cccl")
else()
  set(torch_dir "${TOOLS_DIR}/torch-newest")
  set(oldest_torch_dir "${TOOLS_DIR}/torch-oldest")
  set(safetensors_dir "${TOOLS_DIR}/safetensors")
endif()

# The last one wins.
foreach(root IN LISTS roots)
  if(EXISTS "${root}/${nixl_libraries}")
    set(nixl_dir "${root}/${nixl_libraries}")
  endif()
  if(EXISTS "${root}/cccl/nvidia" AND EXISTS "${root}/rmm")
    set(cuda_dir "${root}/cccl/nvidia/cu13")
    set(rmm_dir "${root}/rmm")
  endif()
endforeach()
