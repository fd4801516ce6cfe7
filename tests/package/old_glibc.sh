#!/usr/bin/env bash
# Checks that what is shipped asks no more of a machine than manylinux_2_28 allows. CMakeLists.txt makes a test of each
# check_ function.
set -euo pipefail
source "$(dirname "$0")/../support/scratch.sh"

allowed_libraries='lib(c\.so\.6|m\.so\.6|dl\.so\.2|pthread\.so\.0|rt\.so\.1|gcc_s\.so\.1)|ld-linux-(x86-64\.so\.2|aarch64\.so\.1)'
allowed_versions='GLIBC_2\.([0-9]|1[0-9]|2[0-8])(\.[0-9]+)?|GCC_[3-7]\.[0-9.]+'

# Prints what a file needs and may not.
excess_needs() {
  readelf --dynamic "$1" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p' | grep -Evx "$allowed_libraries" || true
  readelf --version-info "$1" | sed -n 's/.*Name: \([^ ]*\) *Flags.*/\1/p' | grep -Evx "$allowed_versions" || true
  # In a shared library, the linker leaves a function that glibc 2.28 lacks without a version.
  readelf --dyn-syms --wide "$1" | awk '$5 == "GLOBAL" && $7 == "UND" && $8 !~ /@|^_?Py/ {print $8}'
}

# Checks every program and shared library under a folder, which have to be those named: all_fit FOLDER NAME...
all_fit() {
  while IFS= read -r file; do
    test "$(head --bytes 4 "$file" | tr -d '\0')" = $'\x7fELF' || continue
    basename "$file" >>checked
    excess_needs "$file" | sed "s|^|$file needs |" >>excess
  done < <(find "$1" -type f)
  diff <(printf '%s\n' "${@:2}" | sort) <(sort checked)
  diff /dev/null excess
}

binaries=(libpinned.so.0 libpinned_preload.so pinnedctl _native.abi3.so)

check_the_archive_needs_only_glibc_2_28() {
  mkdir unpacked
  tar --extract --file "$ARCHIVE" --directory unpacked
  all_fit unpacked "${binaries[@]}"
}

check_the_wheel_needs_only_glibc_2_28() {
  test -f "$WHEEL" || skip wheel
  python3 -m zipfile --extract "$WHEEL" unpacked
  all_fit unpacked "${binaries[@]}"
}

check_the_static_library_links_with_glibc_2_28() {
  test -x "$ZIG" || skip zig
  "$ZIG" cc -target "$ARCH-linux-gnu.2.28" -O2 -shared -Wl,--whole-archive "$LIB/libpinned.a" -Wl,--no-whole-archive \
    -lunwind -o linked.so
  nm --dynamic linked.so | grep 'T pinned_alloc$'
  excess_needs linked.so | diff /dev/null -
}

# zig has plain versions of these, and a libunwind, to link in where it sees fit.
check_the_library_copies_with_glibc_and_unwinds_with_libgcc() {
  readelf --dyn-syms --wide "$LIB/libpinned.so.0" >symbols
  for name in memcpy@GLIBC memset@GLIBC _Unwind_RaiseException@GCC; do grep "UND $name" symbols; done
}

run_check "$1"
