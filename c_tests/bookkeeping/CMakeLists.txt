# The program replaces malloc. So does every checker, and it does not run under them.
add_test_program(bookkeeping_tests "" failing_malloc.cpp)
