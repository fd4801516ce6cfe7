// The half of a program that has exceptions. See no_exceptions.cpp.
#include "expect.hpp"
#include "shared_calls.hpp"

TEST(code_with_exceptions_throws_when_linked_beside_code_without, ANY) {
  for (auto call : calls_that_ask_too_much) THROWS(TOO_LARGE, "1125899906842624 bytes", call());
}
