#!/usr/bin/env bash
# Compares the header in $INCLUDE with the baseline of each release. CMakeLists.txt makes a test of each check_ function.
#
# abidiff reads a library that holds a pointer to each of the header's functions. Unlike the debug information of the
# Rust library, that does not change with rustc. Other tests tie the header to the Rust structs and to the exports.
set -euo pipefail
source "$(dirname "$0")/../../tests/support/scratch.sh"
CC=${CC:-cc}

functions() { "$CC" -E -P "$1/pinned.h" | grep -oE 'pinned_[a-z0-9_]+\(' | tr -d '(' | sort; }

constants() { "$CC" -E -dM "$1/pinned.h" | grep -E '^#define PINNED_' | grep -v PINNED_VERSION_ | LC_ALL=C sort; }

# Each struct that starts with its size, and its last field.
ends() {
  "$CC" -E -P "$1/pinned.h" | awk '/^typedef struct .* \{/ {name = $3; sized = 0} /size_t struct_size;/ {sized = 1}
    /^\}/ && sized {print name, last; sized = 0} {last = $NF}'
}

# Builds the library, without the fields that come after those in the file of ends. abidiff's own rule for appended
# fields would also hide other changes to those structs.
describe() {
  "$CC" -E -P "$1/pinned.h" | awk 'FILENAME != "-" {last[$1] = $2; next} /^typedef struct .* \{/ {end = last[$3]}
    /^\}/ {cut = 0; end = ""} !cut {print} end != "" && $NF == end {cut = 1}' "$2" - >surface.c
  functions "$1" | sed 's/.*/__typeof__(&) *abi_&;/' >>surface.c
  "$CC" -g -gdwarf-4 -shared -fPIC -Wall -Wextra -Werror surface.c -o surface.so
}

# Functions, constants, and fields at the end of a struct that starts with its size, may be added.
is_compatible() {
  for baseline in "$here"/*.abi; do
    describe "$1" "${baseline%.abi}.ends"
    abidiff --no-architecture --no-added-syms --harmless "$baseline" surface.so || return
    LC_ALL=C comm -23 "${baseline%.abi}.constants" <(constants "$1") | { ! grep .; } || return
  done
}

# Writes the baseline of a release.
write() {
  ends "$INCLUDE" >"$here/$1.ends"
  constants "$INCLUDE" >"$here/$1.constants"
  describe "$INCLUDE" "$here/$1.ends"
  abidw --no-corpus-path --no-comp-dir-path --no-show-locs --no-architecture --no-elf-needed surface.so >"$here/$1.abi"
}

check_the_abi_of_every_release_is_kept() {
  need abidiff
  is_compatible "$INCLUDE"
}

check_the_abi_check_tells_growth_from_a_break() {
  need abidiff
  edit() { mkdir -p edited && sed "$1" "$INCLUDE/pinned.h" >edited/pinned.h && ! cmp -s {edited,"$INCLUDE"}/pinned.h; }
  appended='s/^} pinned_stats_t;/  uint64_t more;\n&/'
  edit "$appended; s/^uint32_t pinned_version(void);/& void pinned_new(void);\n#define PINNED_NEW 1/"
  is_compatible edited
  for breaking in '/^pinned_status_t pinned_free_sync(/d' \
    's/pinned_set_limit(size_t/pinned_set_limit(uint32_t/' \
    's/^#define PINNED_ZERO 16/#define PINNED_ZERO 17/' \
    's/^} pinned_copy_t;/  size_t more;\n&/' \
    's/  uint64_t hits;/uint64_t more; &/' \
    's/  uint64_t hits;/uint64_t misses;/; s/^  uint64_t misses;/uint64_t hits;/' \
    "$appended; s/  uint64_t hits;/double hits;/" \
    "$appended; /  uint64_t hits;/d"; do
    edit "$breaking"
    "$CC" -fsyntax-only edited/pinned.h
    if is_compatible edited >/dev/null; then echo "this passed: $breaking" && exit 1; fi
  done
}

check_the_names_of_tags_are_left_to_the_program() {
  echo 'int CUstream_st; pinned_pool_t *pinned_pool; pinned_copier_t *pinned_copier;' >names.c
  "$CC" -std=c99 -Wall -Wpedantic -Werror -include "$INCLUDE/pinned.h" -fsyntax-only names.c
}

check_the_program_of_every_call_has_every_call() {
  "$CC" -I"$INCLUDE" -c "$here/every_call.c" -o every_call.o
  diff <(functions "$INCLUDE") <(nm --undefined-only every_call.o | grep -oE 'pinned_[a-z0-9_]+' | sort)
}

if test "$1" = write; then write "$2"; else run_check "$1"; fi
