# The tests of the safe Rust API, and its example, on each machine. Cargo has built them beforehand.

if(EXISTS "${RUST_DIR}/api")
  add_tests(LIST python3 "${CMAKE_CURRENT_SOURCE_DIR}/list_tests.py" "${RUST_DIR}/api" PREFIX rust_
    COMMAND ${on_machine} ${launcher} "${RUST_DIR}/api" --include-ignored --exact <NAME>
    PROPERTIES FAIL_REGULAR_EXPRESSION " 0 passed")
else()
  add_skipped_test(rust_api "there is no ${RUST_DIR}/api" sim gpu)
endif()

add_tests(NAMES rust_the_copiers_example_runs MACHINES sim old gpu COMMAND ${on_machine} ${launcher} "${RUST_DIR}/copies")
