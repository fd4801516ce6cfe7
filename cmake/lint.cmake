# The linters, and the targets that rewrite the generated files of the repository.

add_task(header COMMAND "${CMAKE_COMMAND}" -E env REWRITE_HEADER=1 "${PINNED_CARGO}" test --test header drifted)

# The baseline of a version that is released never changes.
add_task(abi COMMAND "${CMAKE_COMMAND}" -E env "INCLUDE=${PROJECT_SOURCE_DIR}/include"
  bash c_tests/abi/baseline.sh write ${pinned_VERSION})

# Adds the target `name`, which replaces `file` with what a command prints, and check-`name`, which compares the two.
function(add_generated_file name file)
  set(fresh "${PROJECT_BINARY_DIR}/fresh-${name}")
  add_task(${name} COMMAND ${ARGN} > "${fresh}" COMMAND "${CMAKE_COMMAND}" -E copy "${fresh}" ${file})
  add_task(check-${name} COMMAND ${ARGN} > "${fresh}" COMMAND cmp "${fresh}" ${file}
    COMMENT "Checking ${file}. If it differs, run: make ${name}")
endfunction()

set(nvrtc "${tools}/nvrtc/nvidia/cuda_nvrtc/lib")
add_task(nvrtc COMMAND ${fetch} nvrtc)
add_custom_target(ptx)
add_custom_target(check-ptx)
foreach(kernel blocks gather)
  add_generated_file(ptx-${kernel} kernels/${kernel}.ptx "${CMAKE_COMMAND}" -E env "LD_LIBRARY_PATH=${nvrtc}"
    python3 kernels/compile.py "${nvrtc}/libnvrtc.so.11.2" kernels/${kernel}.cu)
  foreach(target ptx check-ptx)
    add_dependencies(${target}-${kernel} nvrtc)
    add_dependencies(${target} ${target}-${kernel})
  endforeach()
endforeach()
add_generated_file(chart docs/performance.svg python3 bench/chart.py)

set(c_files "")
set(python_files "")
foreach(folder bench c_tests examples include kernels python tests tools)
  file(GLOB_RECURSE found RELATIVE "${PROJECT_SOURCE_DIR}" ${folder}/*.[ch] ${folder}/*.[ch]pp ${folder}/*.cu)
  list(APPEND c_files ${found})
  file(GLOB_RECURSE found RELATIVE "${PROJECT_SOURCE_DIR}" ${folder}/*.py)
  list(APPEND python_files ${found})
endforeach()
list(REMOVE_ITEM c_files include/pinned.h)
list(FILTER python_files EXCLUDE REGEX ^tests/)

if(PINNED_FIX)
  set(clang_format_mode -i)
else()
  set(clang_format_mode --dry-run --Werror)
  set(ruff_format_mode --check)
endif()

set(mypy "${CMAKE_COMMAND}" -E env "PYTHONPATH=${tools}/python-lint"
  python3 -m mypy --strict --ignore-missing-imports --cache-dir "${out}/mypy")
add_task(lint
  COMMAND ${fetch} clang-format python-lint
  COMMAND "${PINNED_CARGO}" fmt --all --check
  COMMAND "${PINNED_CARGO}" clippy --locked --workspace --all-targets -- -D warnings
  COMMAND "${PINNED_CARGO}" clippy --locked -p pinned-sim --no-default-features -- -D warnings
  COMMAND "${CMAKE_COMMAND}" -E env "RUSTDOCFLAGS=-D warnings" "${PINNED_CARGO}" doc --quiet --locked --no-deps -p pinned
  COMMAND "${tools}/clang-format/clang_format/data/bin/clang-format" ${clang_format_mode} ${c_files}
  COMMAND "${tools}/python-lint/bin/ruff" check --no-cache .
  COMMAND "${tools}/python-lint/bin/ruff" format --no-cache ${ruff_format_mode} .
  COMMAND ${mypy} ${python_files}
  # The recipe has the same module name as its consumer in tests/package.
  COMMAND ${mypy} conanfile.py)
add_dependencies(lint check-ptx check-chart lint-fuzzers)
