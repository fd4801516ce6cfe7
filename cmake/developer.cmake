# The targets for work on pinned itself. CMakePresets.json turns them on, and the Makefile has an alias for most.
#
# The examples, the benchmark and the tests are projects of their own, which know only the installed package.

set(PINNED_JOBS "" CACHE STRING "How many compilers run at once. The default is one for each CPU")
set(PINNED_ROWS "" CACHE STRING "The arguments of the benchmark")
set(PINNED_DURATION "" CACHE STRING "The seconds that the soak, or each fuzzer, runs for")
set(PINNED_FUZZERS "" CACHE STRING "The fuzzers that the target `fuzz` runs. The default is all")
option(PINNED_FIX "Let the lint target reformat C, C++ and Python" OFF)
set(PINNED_COMPUTE_SANITIZER "" CACHE STRING "NVIDIA's tool, if it is neither on PATH nor in CUDA_HOME")
set(PINNED_CHECKER "" CACHE STRING "What the tests run under: asan, tsan, valgrind, compute-sanitizer or nothing")
option(PINNED_ONLY_C_API "Build only the tests of the C API" OFF)

set_property(GLOBAL PROPERTY TARGET_MESSAGES OFF)
if(NOT PINNED_JOBS)
  cmake_host_system_information(RESULT PINNED_JOBS QUERY NUMBER_OF_LOGICAL_CORES)
endif()

# All presets for this machine share this folder's prefix, sim and rust, which are what a machine without Rust needs.
set(out "${PROJECT_SOURCE_DIR}/build")
if(CMAKE_CROSSCOMPILING)
  set(out "${PROJECT_BINARY_DIR}")
  set(toolchain "-DCMAKE_TOOLCHAIN_FILE=${CMAKE_TOOLCHAIN_FILE}")
endif()
set(prefix "${out}/prefix")
set(tools "${PROJECT_SOURCE_DIR}/.tools")
set(fetch python3 "${PROJECT_SOURCE_DIR}/tools/fetch.py")
set(release "pinned-${pinned_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
set(archive "${out}/dist/${release}.tar.gz")
set(sdist "${out}/dist/libpinned-${pinned_VERSION}.tar.gz")
set(wheel "${out}/dist/libpinned-${pinned_VERSION}-cp310-abi3-manylinux_2_28_${CMAKE_SYSTEM_PROCESSOR}.whl")

# Adds a target whose commands run in the source folder, with their output shown as it comes.
function(add_task name)
  add_custom_target(${name} ${ARGN} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" USES_TERMINAL VERBATIM)
endfunction()

# Sets `result` to the commands that configure the project of `source` in `binary`, and build `target` there.
function(project_commands result source binary target)
  set(${result}
    COMMAND "${CMAKE_COMMAND}" -S ${source} -B "${binary}" "-DCMAKE_PREFIX_PATH=${prefix}" -DCMAKE_BUILD_TYPE=Release
            --log-level=NOTICE ${toolchain} ${ARGN} > /dev/null
    COMMAND "${CMAKE_COMMAND}" --build "${binary}" --target ${target} --parallel ${PINNED_JOBS} PARENT_SCOPE)
endfunction()

# Sets `result` to the commands that build both simulated drivers into `folder`. The other arguments are cargo's.
function(sim_commands result folder)
  pinned_cargo_command(old build -p pinned-sim --no-default-features ${ARGN}
    COPY libcuda_sim.so "${folder}/old/libcuda.so.1")
  pinned_cargo_command(modern build -p pinned-sim ${ARGN} COPY libcuda_sim.so "${folder}/modern/libcuda.so.1")
  # cudarc tries the name without a version first.
  set(${result}
    COMMAND ${old} COMMAND "${CMAKE_COMMAND}" -E create_symlink libcuda.so.1 "${folder}/old/libcuda.so"
    COMMAND ${modern} COMMAND "${CMAKE_COMMAND}" -E create_symlink libcuda.so.1 "${folder}/modern/libcuda.so"
    PARENT_SCOPE)
endfunction()

# What needs Rust or the network.
if(PINNED_PREBUILT)
  foreach(name package sim rust-programs conan numpy pip nixl rmm safetensors torch-headers)
    add_custom_target(${name})
  endforeach()
else()
  cmake_path(GET PINNED_CARGO PARENT_PATH cargo_dir)
  find_program(rustc rustc HINTS "${cargo_dir}" REQUIRED)
  execute_process(COMMAND "${rustc}" --print host-tuple
    OUTPUT_VARIABLE rust_host OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

  if(PINNED_ZIG STREQUAL "${tools}/zig/ziglang/zig")
    add_task(zig COMMAND ${fetch} zig)
    add_dependencies(pinned_build zig)
  endif()

  # The package is installed in one place and used from another, which shows that it is relocatable.
  add_task(package
    COMMAND "${CMAKE_COMMAND}" -E rm -rf "${prefix}" "${out}/staging"
    COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${out}/staging" > /dev/null
    COMMAND "${CMAKE_COMMAND}" -E rename "${out}/staging" "${prefix}")
  add_dependencies(package pinned_build pinnedctl_build pinned_preload_build pinned_python_build)

  sim_commands(commands "${out}/sim" --profile sim)
  add_task(sim ${commands})

  pinned_cargo_command(command build --test api --example copies
    COPY api "${out}/rust/api" copies "${out}/rust/copies")
  add_task(rust-programs COMMAND ${command} COMMAND "${CMAKE_STRIP}" "${out}/rust/api" "${out}/rust/copies")
  add_task(rust-test COMMAND "${PINNED_CARGO}" test --locked)

  # Each release has a script that runs its programs on this library.
  file(GLOB releases CONFIGURE_DEPENDS tests/compatibility/[0-9]*.sh)
  set(commands "")
  foreach(script IN LISTS releases)
    list(APPEND commands COMMAND "${CMAKE_COMMAND}" -E env --unset=MAKEFLAGS "PREFIX=${prefix}" "SIM_DIR=${out}/sim"
      "WORK=${out}/compatibility" "JOBS=${PINNED_JOBS}" "CARGO=${PINNED_CARGO}"
      "CARGO_TARGET_DIR=${PINNED_CARGO_TARGET_DIR}" bash "${script}")
  endforeach()
  if(releases)
    add_task(compatibility ${commands})
    add_dependencies(compatibility package sim)
  endif()

  foreach(name conan numpy pip nixl rmm safetensors torch-headers)
    add_task(${name} COMMAND ${fetch} ${name})
  endforeach()
  include(cmake/lint.cmake)
  add_subdirectory(tools/fuzz)
endif()
add_task(stage-nixl COMMAND ${fetch} stage-nixl)
add_task(stage-rmm COMMAND ${fetch} stage-rmm)

add_task(dist COMMAND "${CMAKE_COMMAND}" "-DPREFIX=${prefix}" "-DNAME=${release}" "-DTO=${out}/dist" -P cmake/archive.cmake)

if(NOT PINNED_PREBUILT AND NOT CMAKE_CROSSCOMPILING)
  # With the package's own settings, cargo has nothing to do, and the wheel gets the files that the tests have run.
  add_task(wheel COMMAND ${fetch} zig wheel-tools
    COMMAND "${CMAKE_COMMAND}" -E env --unset=MAKEFLAGS "PYTHONPATH=${tools}/wheel-tools:${tools}/zig"
            "CMAKE_EXECUTABLE=${CMAKE_COMMAND}" "CMAKE_GENERATOR=${CMAKE_GENERATOR}"
            python3 -m build --no-isolation --sdist --wheel --outdir "${out}/dist" "-Cbuild-dir=${out}/wheel"
            "-Ccmake.define.PINNED_CARGO_TARGET_DIR=${PINNED_CARGO_TARGET_DIR}" > /dev/null)
  add_dependencies(wheel package)
  add_dependencies(dist wheel)
endif()

project_commands(commands examples "${out}/examples" all)
add_task(demo ${commands} COMMAND "${out}/examples/demo")

separate_arguments(rows UNIX_COMMAND "${PINNED_ROWS}")
project_commands(commands bench "${out}/bench" all)
add_task(bench ${commands} COMMAND "${out}/bench/bench" ${rows})

project_commands(commands bench/preload "${out}/bench-preload" all "-DLLAMA_DIR=${tools}/llama.cpp")
add_task(bench-preload COMMAND ${fetch} llama-cpp ${commands}
  COMMAND python3 bench/preload/compare.py "${prefix}/bin/pinnedctl" "${out}/bench-preload/bin" ${rows})

foreach(name dist demo bench bench-preload)
  add_dependencies(${name} package)
endforeach()

if(PINNED_CHECKER)
  set(tests_dir "${PROJECT_BINARY_DIR}/tests")
  include(cmake/checkers.cmake)
else()
  set(tests_dir "${out}/tests")
  set(options "-DSIM_DIR=${out}/sim" "-DRUST_DIR=${out}/rust" "-DARCHIVE=${archive}" "-DWHEEL=${wheel}" "-DSDIST=${sdist}"
    "-DCARGO_TARGET_DIR=${PINNED_CARGO_TARGET_DIR}" "-DZIG=${PINNED_ZIG}" "-DTOOLS_DIR=${tools}"
    "-DPREBUILT=${PINNED_PREBUILT}" -DSLOW_PACKAGES=OFF)

  project_commands(commands tests "${tests_dir}" all ${options} -DFRAMEWORKS=OFF)
  add_task(tests ${commands})
  add_dependencies(tests dist sim)
  if(NOT CMAKE_CROSSCOMPILING)
    add_dependencies(tests rust-programs numpy pip)
  endif()

  project_commands(commands tests "${tests_dir}" all ${options} -DFRAMEWORKS=ON)
  add_task(all-tests ${commands})
  add_dependencies(all-tests dist sim rust-programs numpy pip nixl rmm safetensors torch-headers)

  project_commands(commands tests "${tests_dir}" all ${options} -DFRAMEWORKS=OFF -DSLOW_PACKAGES=ON)
  add_task(slow-package-tests ${commands})
  add_dependencies(slow-package-tests dist sim rust-programs numpy pip conan)

  set(seconds "$<IF:$<BOOL:${PINNED_DURATION}>,${PINNED_DURATION},300>")
  project_commands(commands tests "${tests_dir}" soak ${options})
  add_task(soak ${commands} COMMAND "${tests_dir}/soak/soak" ${seconds})
  add_dependencies(soak package)
endif()

# CTest runs the tests of that project from here. enable_testing() would only add a target called "test".
file(CONFIGURE OUTPUT CTestTestfile.cmake CONTENT "subdirs(\"${tests_dir}\")\n")
