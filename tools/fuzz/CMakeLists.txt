# The target fuzz-NAME builds and runs one fuzzer, and `fuzz` those of PINNED_FUZZERS.

set(rust_fuzzers calls settings system dump page)
set(options_calls -max_len=400 -len_control=0)
set(options_settings -max_len=64)
set(options_dump c_tests/fixtures)
set(options_page -len_control=0)

set(coverage level=4 inline-8bit-counters pc-table trace-compares)
list(TRANSFORM coverage PREPEND -Cllvm-args=-sanitizer-coverage-)
list(JOIN coverage " " coverage)
set(flags "RUSTFLAGS=-Cpasses=sancov-module ${coverage} --cfg fuzzing")
# Naming the target keeps the flags away from build scripts and macros.
set(cargo_options --manifest-path tools/fuzz/Cargo.toml --jobs ${PINNED_JOBS} --target ${rust_host})
set(target_dir "${PINNED_CARGO_TARGET_DIR}/fuzz")
set(bin "${out}/fuzz/bin")

foreach(name IN LISTS rust_fuzzers)
  pinned_cargo_command(build_${name} build --bin ${name} ${cargo_options} TARGET_DIR "${target_dir}"
    ENVIRONMENT "${flags}" COPY ${name} "${bin}/${name}")
endforeach()
set(build_safetensors clang++ -std=c++17 -O1 -g -Wall -Wextra -fsanitize=fuzzer,address,undefined
  -fno-sanitize-recover=all -Iexamples tools/fuzz/safetensors.cpp -o "${bin}/safetensors")

set(seconds "$<IF:$<BOOL:${PINNED_DURATION}>,${PINNED_DURATION},60>")
foreach(name IN LISTS rust_fuzzers ITEMS safetensors)
  add_task(fuzz-${name}
    COMMAND "${CMAKE_COMMAND}" -E make_directory "${bin}"
    COMMAND ${build_${name}}
    COMMAND bash tools/fuzz/run.sh "${out}" ${name} -max_total_time=${seconds} ${options_${name}})
endforeach()
add_dependencies(fuzz-calls sim)

separate_arguments(chosen UNIX_COMMAND "${PINNED_FUZZERS}")
if(NOT chosen)
  set(chosen ${rust_fuzzers} safetensors)
endif()
list(TRANSFORM chosen PREPEND fuzz-)
add_custom_target(fuzz)
add_dependencies(fuzz ${chosen})

# With the flags and the folder of the build, libFuzzer is compiled only once.
add_task(lint-fuzzers
  COMMAND "${PINNED_CARGO}" fmt --check --manifest-path tools/fuzz/Cargo.toml
  COMMAND "${CMAKE_COMMAND}" -E env "${flags}"
          "${PINNED_CARGO}" clippy --locked ${cargo_options} --target-dir "${target_dir}" -- -D warnings)
