# The target `tests` for PINNED_CHECKER. tests/support/checkers.cmake has the C and C++ side, and the tests left out.
set(options "-DCHECKER=${PINNED_CHECKER}" "-DONLY_C_API=${PINNED_ONLY_C_API}")

# This one needs a GPU, and tests the ordinary package.
if(PINNED_CHECKER STREQUAL "compute-sanitizer")
  unset(checker CACHE)
  if(PINNED_COMPUTE_SANITIZER)
    find_program(checker "${PINNED_COMPUTE_SANITIZER}")
  else()
    find_program(checker compute-sanitizer PATHS "$ENV{CUDA_HOME}/bin" /usr/local/cuda/bin)
  endif()
  if(NOT checker)
    message(FATAL_ERROR "This needs the CUDA toolkit's compute-sanitizer. Put it on PATH, or set COMPUTE_SANITIZER.")
  endif()
  project_commands(commands tests "${tests_dir}" all ${options} "-DRUNTIME=${checker}")
  add_task(tests ${commands} COMMAND bash tests/support/on_machine.sh gpu "${tests_dir}/c_tests/tests" /bin/true)
  add_dependencies(tests package)
  return()
endif()

if(PINNED_PREBUILT)
  message(FATAL_ERROR "${PINNED_CHECKER} builds the library anew, so it cannot use a prebuilt one.")
elseif(PINNED_CHECKER STREQUAL "valgrind")
  find_program(runtime valgrind REQUIRED)
else()
  # One process can have only one runtime. It is rustc's, which C and C++ compilers of any age can call.
  execute_process(COMMAND "${rustc}" --print target-libdir OUTPUT_VARIABLE libdir OUTPUT_STRIP_TRAILING_WHITESPACE)
  file(GLOB runtime "${libdir}/librustc*_rt.${PINNED_CHECKER}.a")
  if(NOT runtime)
    message(FATAL_ERROR "${PINNED_CHECKER} needs Rust's sanitizer runtimes, which this toolchain lacks. Those of rustup have them.")
  endif()
endif()

# With --target, the flags do not reach build scripts and macros. RUSTC_BOOTSTRAP lets a stable toolchain take them.
set(cargo_options --jobs ${PINNED_JOBS} --profile checked --target ${rust_host})
set(cargo_settings TARGET_DIR "${PINNED_CARGO_TARGET_DIR}/${PINNED_CHECKER}")
if(PINNED_CHECKER STREQUAL "asan")
  list(APPEND cargo_settings ENVIRONMENT RUSTC_BOOTSTRAP=1 "RUSTFLAGS=-Zsanitizer=address -Cforce-frame-pointers=yes")
elseif(PINNED_CHECKER STREQUAL "tsan")
  # ThreadSanitizer has to see inside the standard library's locks, so that is built from its source. Cargo has no other
  # way to be told where the source is.
  set(rust_src "${PROJECT_BINARY_DIR}/rust-src")
  set(fetch_tools COMMAND ${fetch} --link-rust-src "${rust_src}")
  list(APPEND cargo_options -Zbuild-std)
  list(APPEND cargo_settings
    ENVIRONMENT RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=thread "__CARGO_TESTS_ONLY_SRC_ROOT=${rust_src}")
endif()
add_custom_target(checker-tools ${fetch_tools} VERBATIM)

set(checked "${PROJECT_BINARY_DIR}/checked")
sim_commands(rust_commands "${checked}/sim" ${cargo_options} ${cargo_settings})
pinned_cargo_command(command build --lib ${cargo_options} ${cargo_settings}
  COPY libpinned.so "${checked}/lib/libpinned.so.0" libpinned.a "${checked}/lib/libpinned.a")
list(APPEND rust_commands COMMAND ${command})

function(add_checked_program kind name)
  # A program exports its sanitizer's runtime to the simulated driver.
  pinned_cargo_command(command rustc --${kind} ${name} ${cargo_options} -- -Clink-arg=-rdynamic ${cargo_settings}
    COPY ${name} "${checked}/rust/${name}")
  set(rust_commands ${rust_commands} COMMAND ${command} PARENT_SCOPE)
endfunction()
if(NOT PINNED_ONLY_C_API)
  add_checked_program(test api)
  add_checked_program(example copies)
endif()

project_commands(commands tests "${tests_dir}" all ${options} "-DRUNTIME=${runtime}" "-DLIB_DIR=${checked}/lib"
  "-DSIM_DIR=${checked}/sim" "-DRUST_DIR=${checked}/rust")
add_task(tests ${rust_commands} ${commands} COMMENT "Building the library and its tests for ${PINNED_CHECKER}")
add_dependencies(tests checker-tools)
