# Each PAGE.inc here is the C++ code of docs/PAGE.md. Tests in other folders include and run it.
# The last example of docs/cpp.md needs RMM, so it is apart in rmm.inc.
add_test_program(manual_tests "" pages.cpp)
target_compile_definitions(manual_tests PRIVATE SOURCE_ROOT="${source_root}")
