#!/usr/bin/env bash
# Checks of the installed package in $LIB and $INCLUDE. CMakeLists.txt makes a test of each check_ function.
set -euo pipefail
source "$(dirname "$0")/../support/scratch.sh"
prefix=$(dirname "$INCLUDE")

declared() { "$CC" -E -P "$INCLUDE/pinned.h" | grep -oE 'pinned_[a-z0-9_]+\(' | tr -d '(' | sort; }

# Prints the first block of a language from the README.
readme() { awk -v fence='```'"$1" '$0 == fence {on = 1; next} on && /^```/ {exit} on' "$SOURCE/README.md"; }

check_the_libraries_export_exactly_the_header() {
  test "$(declared | wc -l)" -gt 20
  diff <(declared) <(nm --dynamic --defined-only "$LIB/libpinned.so" | awk '{print $3}' | sort)
  diff <(declared) <(nm --extern-only --defined-only "$LIB/libpinned.a" | awk 'NF == 3 {print $3}' | sort)
}

check_the_shared_library_has_a_soname_and_needs_no_cuda() {
  readelf --dynamic "$LIB/libpinned.so" >dynamic
  grep 'SONAME.*libpinned\.so\.0]' dynamic
  grep NODELETE dynamic
  test -z "$(grep -E 'cuda|RPATH|RUNPATH' dynamic)"
}

check_no_installed_text_names_the_build_tree() {
  test -z "$(grep -rIlF "$SOURCE" "$prefix")"
}

check_a_version_from_the_future_is_not_found() {
  printf 'cmake_minimum_required(VERSION 3.20)\nproject(v C)\nfind_package(pinned ${WANTED} REQUIRED)\n' >CMakeLists.txt
  "$CMAKE" -B old -DCMAKE_PREFIX_PATH="$prefix" -DWANTED=0.1
  if "$CMAKE" -B new -DCMAKE_PREFIX_PATH="$prefix" -DWANTED=99 2>refusal; then exit 1; fi
  grep -i 'version' refusal
}

check_pkg_config_gives_working_flags() {
  need pkg-config
  export PKG_CONFIG_PATH=$LIB/pkgconfig
  eval "flags=($(pkg-config --cflags --libs pinned))"
  "$CC" "$here/c99.c" "${flags[@]}" -o program
  LD_LIBRARY_PATH=$LIB ./program
}

check_the_archive_links_beside_another_rust_library() {
  need rustc
  echo '#[no_mangle] pub extern "C" fn other() -> bool { std::panic::catch_unwind(|| panic!()).is_err() }' >other.rs
  echo '#include <stdlib.h>
        _Bool other(void);
        __attribute__((constructor)) static void unwinds(void) { if (!other()) abort(); }' >caller.c
  rustc --crate-type staticlib other.rs
  "$CC" -I"$INCLUDE" "$here/c99.c" caller.c "$LIB/libpinned.a" libother.a -lpthread -ldl -lm -o ours_first
  "$CC" -I"$INCLUDE" "$here/c99.c" caller.c libother.a "$LIB/libpinned.a" -lpthread -ldl -lm -o ours_last
  ./ours_first
  ./ours_last
}

check_the_archive_keeps_the_report_at_exit() {
  echo '#include <pinned.h>
        int main(void) { void *block; return pinned_alloc(100, 0, &block); }' >leak.c
  "$CC" -I"$INCLUDE" leak.c "$LIB/libpinned.a" -lpthread -ldl -lm -o leak
  PINNED_CHECK=1 ./leak 2>&1 | grep 'leak at exit'
}

# With the package's own settings, cargo has nothing to do. shipping.sh builds with the default ones.
check_add_subdirectory_builds_it() {
  need cargo
  "$CMAKE" -S "$here/embedded" -B build -DSOURCE="$SOURCE" -DPINNED_CARGO_TARGET_DIR="$CARGO_TARGET_DIR" -DPINNED_ZIG="$ZIG"
  "$CMAKE" --build build
  build/uses_pinned
  build/uses_static
}

check_the_readme_example_works_as_written() {
  readme c >app.c
  readme cmake >CMakeLists.txt
  "$CMAKE" -B build -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_C_FLAGS='-Wall -Wextra -Werror'
  "$CMAKE" --build build
  build/app | grep '1048576 bytes in use'
}

run_check "$1"
