# The program replaces malloc, and so does every checker.
if(NOT CHECKER)
  add_test_program(bookkeeping_tests "" failing_malloc.cpp)
endif()
