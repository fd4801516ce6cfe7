#!/usr/bin/env bash
# A linker for rustc, whose output runs on an older glibc than this machine's. zig knows the symbols of every release.
#
# cmake/cargo.cmake sets the variables that start with PINNED_.
set -euo pipefail

# For -lgcc_s, zig would link in an unwinder of its own. That one crashes when the system's unwinds through our frames,
# as it does for pthread_exit. The system's may itself need a later glibc.
unwinder=("$PINNED_LIBGCC_S" -Wl,--allow-shlib-undefined)
strip_debug=false
arguments=()
previous=
for argument; do
  test "$previous" != -o || output=$argument
  previous=$argument
  case $argument in
    -lgcc_s) ;;
    # The preload library asks for a private unwinder.
    -lgcc_eh) unwinder=(-lunwind) ;;
    # zig would also strip the names of functions, which profilers and debuggers show.
    -Wl,--strip-debug) strip_debug=true ;;
    # zig brings its own linker, and refuses these or warns of them.
    -B*/gcc-ld | -fuse-ld=* | -Wl,-O1 | -Wl,--fix-cortex-a53-843419) ;;
    *) arguments+=("$argument") ;;
  esac
done

"$PINNED_ZIG" cc -target "$PINNED_ZIG_TARGET" -O2 "${arguments[@]}" "${unwinder[@]}"
if $strip_debug; then "$PINNED_OBJCOPY" --strip-debug "$output"; fi
