# The Python package, and its adapters for PyTorch and CuPy.
add_library(hold_up MODULE hold_up.cpp)
target_include_directories(hold_up PRIVATE "${source_root}/examples")
target_link_libraries(hold_up PRIVATE ${CMAKE_DL_LIBS})

if(TARGET torch_stand_in)
  get_target_property(stand_in torch_stand_in TORCH_FOLDER)
endif()

# Makes a test of each function test_NAME in PREFIX_tests.py, on each machine. Any output fails it, so exit has to be silent.
function(add_python_tests prefix)
  set(harness python3 "${CMAKE_CURRENT_SOURCE_DIR}/harness.py")
  add_tests(LIST ${harness} --list "${CMAKE_CURRENT_SOURCE_DIR}/${prefix}_tests.py" MACHINES ${ARGN} PREFIX ${prefix}_
    COMMAND ${harness} <MACHINE> ${prefix}_tests <NAME>
    ENVIRONMENT "PYTHONPATH=$<TARGET_FILE_DIR:pinned::pinned>/python${numpy_path}" PYTHONDONTWRITEBYTECODE=1 PYTHONOPTIMIZE=
      "XDG_CACHE_HOME=${CMAKE_CURRENT_BINARY_DIR}/cache" "HOLD_UP=$<TARGET_FILE:hold_up>" "STAND_IN=${stand_in}"
      "TESTS=$<TARGET_FILE:tests>" "CMAKE=${CMAKE_COMMAND}"
    PROPERTIES FAIL_REGULAR_EXPRESSION .)
endfunction()

add_python_tests(python sim)
add_python_tests(free_threaded sim)
add_python_tests(checkpoint none)
add_python_tests(copier sim gpu)
if(FRAMEWORKS)
  set(label framework)
  add_python_tests(shim sim)
  foreach(prefix pytorch cupy tensor weights)
    add_python_tests(${prefix} gpu)
  endforeach()
endif()

# The frameworks above have their own NumPy.
set(label "")
if(NOT PREBUILT)
  set(numpy_path ":${TOOLS_DIR}/numpy")
endif()
add_python_tests(numpy sim gpu)
add_python_tests(layout sim gpu)
