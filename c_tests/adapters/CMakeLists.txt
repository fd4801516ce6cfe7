# The PyTorch and CuPy adapters, and the Python package.
set(TORCH_DIR "" CACHE PATH
  "Holds PyTorch's include and lib/libc10.so. If it is empty, the tests use python3's own PyTorch, or are skipped")

set(torch "${TORCH_DIR}")
if(NOT torch)
  execute_process(COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').origin)"
    OUTPUT_VARIABLE torch ERROR_QUIET)
  get_filename_component(torch "${torch}" DIRECTORY)
endif()

if(torch)
  # It is named and placed so that the Python package can link its adapter against it too.
  set(stand_in "${CMAKE_CURRENT_BINARY_DIR}/stand_in/torch")
  file(MAKE_DIRECTORY "${stand_in}/lib")
  file(CREATE_LINK "${torch}/include" "${stand_in}/include" SYMBOLIC)
  file(CREATE_LINK "${torch}/lib/libc10.so" "${stand_in}/lib/libc10.so" SYMBOLIC)
  add_library(torch_stand_in SHARED stand_in.cpp)
  set_target_properties(torch_stand_in PROPERTIES OUTPUT_NAME torch_cpu LIBRARY_OUTPUT_DIRECTORY "${stand_in}/lib")
  target_include_directories(torch_stand_in SYSTEM PUBLIC "${torch}/include")
  target_link_libraries(torch_stand_in PUBLIC "${torch}/lib/libc10.so")

  add_test_program(torch_tests torch_ torch_allocator.cpp torch_streams.cpp)
  target_link_libraries(torch_tests PRIVATE torch_stand_in)
else()
  add_test(NAME sim.torch_adapter_needs_the_headers_of_pytorch COMMAND sh -c "exit 77")
  set_tests_properties(sim.torch_adapter_needs_the_headers_of_pytorch PROPERTIES SKIP_RETURN_CODE 77)
endif()

add_library(hold_up MODULE hold_up.cpp)
target_include_directories(hold_up PRIVATE "${source_root}/examples")
target_link_libraries(hold_up PRIVATE ${CMAKE_DL_LIBS})

# Makes a test of each function test_NAME in PREFIX_tests.py. Any output fails it, so exit has to be silent.
function(add_python_tests machine prefix)
  set(script "${CMAKE_CURRENT_SOURCE_DIR}/${prefix}_tests.py")
  set(environment ${environment_${machine}} "PYTHONPATH=$<TARGET_FILE_DIR:pinned::pinned>/python"
    PYTHONDONTWRITEBYTECODE=1 PYTHONOPTIMIZE= "XDG_CACHE_HOME=${CMAKE_CURRENT_BINARY_DIR}/cache"
    "HOLD_UP=$<TARGET_FILE:hold_up>" "STAND_IN=${stand_in}" "TESTS=$<TARGET_FILE:tests>" "CMAKE=${CMAKE_COMMAND}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${script}")
  file(STRINGS "${script}" behaviours REGEX "^def test_")
  list(TRANSFORM behaviours REPLACE "^def test_([a-z0-9_]+).*" "\\1")
  foreach(behaviour IN LISTS behaviours)
    add_test(NAME ${machine}.${prefix}_${behaviour}
      COMMAND python3 "${CMAKE_CURRENT_SOURCE_DIR}/harness.py" ${machine} ${prefix}_tests ${behaviour})
    set_tests_properties(${machine}.${prefix}_${behaviour} PROPERTIES
      ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 FAIL_REGULAR_EXPRESSION "." TIMEOUT 180)
  endforeach()
endfunction()

add_python_tests(sim python)
add_python_tests(sim shim)
add_python_tests(gpu pytorch)
add_python_tests(gpu cupy)
