# What the script of each release uses to build that release's programs, and to run them on the library of this checkout.
#
# `make compatibility` runs every script here that is named for a version, with PREFIX, SIM_DIR, WORK, JOBS, CARGO and
# CARGO_TARGET_DIR set. The builds in $WORK are kept, so a second run compiles little.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../.." && pwd)
work=$WORK/$(basename "$0" .sh)
release=$work/source

step() { echo "== $(basename "$work"): $1"; }

# Puts the tree of a commit in $release.
check_out() {
  test -d "$release" && return
  git -C "$root" cat-file -e "$1^{commit}" || { echo "This needs a clone with the commit $1." >&2 && exit 1; }
  rm -rf "$release.part" && mkdir -p "$release.part"
  git -C "$root" archive "$1" | tar --extract --directory "$release.part"
  mv "$release.part" "$release"
}

# Changes the words of a message that a test of the release expects, since messages may be reworded: reword FILE OLD NEW
reword() {
  if grep -qF "$2" "$release/$1"; then sed -i "s/$2/$3/" "$release/$1"; fi
}

# Makes $work/prefix: today's package with the release's headers. A program that is built against it is the one that
# was built against the release. Only the version's numbers are today's, since tests compare them with the library's.
make_mixed_prefix() {
  rm -rf "$work/prefix" && cp -a "$PREFIX" "$work/prefix"
  grep -E '^#define PINNED_VERSION_(MAJOR|MINOR|PATCH) ' "$PREFIX/include/pinned.h" | while read -r _ name number; do
    sed -i "s/^#define $name .*/#define $name $number/" "$release/include/pinned.h"
  done
  rm -r "$work/prefix/include" && cp -a "$release/include" "$work/prefix/include"
}

# Builds a CMake project of the release: build_project FOLDER BUILD PREFIX [OPTION...]
build_project() {
  cmake -S "$release/$1" -B "$work/$2" -DCMAKE_PREFIX_PATH="$3" -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_RULE_MESSAGES=OFF -DCMAKE_TARGET_MESSAGES=OFF "${@:4}" >/dev/null
  cmake --build "$work/$2" --parallel "$JOBS" -- --quiet
}

# Runs the tests of a build that need no GPU, and prints failures and the counts: run_tests BUILD WANTED [UNWANTED]
run_tests() {
  (cd "$work/$1" && ctest --parallel "$JOBS" --output-on-failure --no-tests=error -R "$2" -E "^gpu\.${3:+|$3}") |
    grep -vE '^ *Start +[0-9]+: |[. ] Passed +[0-9.]+ sec$|\*\*\*Skipped|^$'
}

any_of() { local IFS='|' && echo "$*"; }

# Makes the crate $work/crate, which depends on today's crate. Its documentation is the files that are named, and the
# rest of its manifest is read from standard input.
make_crate() {
  mkdir -p "$work/crate/src"
  cp "$root/Cargo.lock" "$work/crate"
  printf '#![doc = include_str!("%s")]\n' "$@" >"$work/crate/src/lib.rs"
  cat >"$work/crate/Cargo.toml" <<END
package = { name = "earlier-programs", edition = "2024" }
workspace = {}
dependencies.pinned.path = "$root"
$(cat)
END
}

run_cargo() { (cd "$work/crate" && "$CARGO" "$1" --quiet --jobs "$JOBS" "${@:2}"); }

# Builds programs of that crate, and copies them to $work/rust: build_rust_programs CARGO_OPTION...
build_rust_programs() {
  run_cargo build --message-format=json-render-diagnostics "$@" | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' |
    while read -r program; do install -D "$program" "$work/rust/$(basename "$program" | cut -d- -f1)"; done
}

# Prints the examples in the doc comments of Rust files.
doc_examples() { sed -nE 's|^ *//[/!] ?||p' "$@" | sed -n '/^```/,/^```/p'; }
