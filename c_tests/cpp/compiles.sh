#!/usr/bin/env bash
# What the installed headers in $INCLUDE compile to, and what they refuse. CMakeLists.txt makes a test of each check_.
set -euo pipefail
source "$(dirname "$0")/../../tests/support/scratch.sh"

strict=(-I"$INCLUDE" -Wall -Wextra -Werror -Wpedantic -Wshadow -Wconversion -Wsign-conversion -Wold-style-cast)

check_each_header_compiles_alone() {
  parts=$(grep -o 'pinned/[a-z_]*\.hpp' "$INCLUDE/pinned.hpp")
  for header in $parts pinned/detail.hpp pinned/progress.hpp; do
    echo "#include <$header>" | "$CXX" -std=c++17 "${strict[@]}" -fsyntax-only -xc++ -
  done
}

check_every_method_compiles_without_a_warning_in_every_mode() {
  for mode in -std=c++17 -std=c++20 '-std=c++17 -fno-rtti' '-std=c++20 -fno-exceptions -fno-rtti'; do
    "$CXX" $mode "${strict[@]}" -fsyntax-only "$here/instances.cpp"
  done
}

check_a_wrong_element_type_is_refused_with_the_reason() {
  cat >wrong.cpp <<'END'
#include <pinned.hpp>
#include <string>
struct alignas(512) Wide {};
pinned::buffer<std::string> strings;
pinned::buffer<const int> constants;
pinned::device_buffer<Wide> wide;
void mix(pinned::copier &copier, pinned::device_buffer<float> &floats, int (&ints)[2]) { copier.write(floats, 0, ints, 0); }
END
  if "$CXX" -std=c++17 -I"$INCLUDE" -fsyntax-only wrong.cpp 2>errors; then exit 1; fi
  for reason in 'trivially copyable' 'not be const' 'aligned to 256' 'same element type'; do grep "error.*$reason" errors; done
}

check_an_owner_does_not_link_across_the_two_error_modes() {
  echo 'pinned::buffer<int> make() { return {}; }' >maker.cpp
  echo 'pinned::buffer<int> make(); int main() { return !make().empty(); }' >user.cpp
  "$CXX" -std=c++17 -I"$INCLUDE" -include pinned/buffer.hpp -c maker.cpp user.cpp
  "$CXX" maker.o user.o "$LIBRARY"
  "$CXX" -std=c++17 -I"$INCLUDE" -include pinned/buffer.hpp -fno-exceptions -c user.cpp
  if "$CXX" maker.o user.o "$LIBRARY" 2>errors; then exit 1; fi
  grep 'make.*aborting' errors
}

run_check "$1"
