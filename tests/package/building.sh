#!/usr/bin/env bash
# Checks that the build works whatever nvcc and cargo settings there are. CMakeLists.txt makes a test of each check_
# function. shipping.sh builds the whole library under both.
set -euo pipefail
source "$(dirname "$0")/../support/scratch.sh"
unset CARGO_TARGET_DIR CARGO_BUILD_TARGET MAKEFLAGS PREBUILT

# Checks cudarc from a folder of the checkout, and prints the major version of CUDA that its build script chose.
cudarc_version_in() {
  (cd "$SOURCE/$1" && cargo check --locked --package cudarc --target-dir "$scratch/target" --message-format=json) |
    sed -n 's/.*"CUDA_MAJOR_VERSION","\([0-9]*\)".*/\1/p'
}

check_cargo_runs_no_nvcc_and_keeps_a_chosen_version() {
  add_future_nvcc
  for folder in . tools/fuzz; do
    version=$(cudarc_version_in $folder)
    test -n "$version"
  done
  version=$(CUDARC_CUDA_VERSION=11080 cudarc_version_in .)
  test "$version" = 11
  test ! -e nvcc.ran
}

# Copies the build's files, with empty crates in place of ours. Those build in a moment.
copy_the_build() {
  (cd "$SOURCE" && cp -r --parents .cargo CMakeLists.txt CMakePresets.json LICENSE-* Makefile cmake python \
    preload/install.cmake tools/pinnedctl/install.cmake tools/fetch.py tools/fuzz/CMakeLists.txt "$scratch")
  ln -s "$TOOLS" .tools
  mkdir target
  ln -s "$ZIG_GLOBAL_CACHE_DIR" target/zig
  rm -r python/native
  mkdir -p include src preload/src python/native/src tools/sim/src tools/pinnedctl/src tests examples
  cat >Cargo.toml <<END
workspace.members = ["preload", "python/native", "tools/pinnedctl", "tools/sim"]
profile = { sim.inherits = "release", tool.inherits = "release" }

[package]
name = "pinned"
version = "0.1.0"
edition = "2021"

[features]
c-library = []
END
  echo 'package = { name = "pinnedctl", edition = "2021" }' >tools/pinnedctl/Cargo.toml
  echo 'package = { name = "pinned-sim", edition = "2021" }
        lib = { name = "cuda_sim", crate-type = ["cdylib"] }' >tools/sim/Cargo.toml
  echo 'package = { name = "pinned-preload", edition = "2021" }
        lib.crate-type = ["cdylib"]' >preload/Cargo.toml
  echo 'package = { name = "pinned-python", edition = "2021" }
        lib.crate-type = ["cdylib"]' >python/native/Cargo.toml
  echo '#[no_mangle] pub extern "C" fn pinned_nothing() {}' | tee {.,preload,python/native}/src/lib.rs >tools/sim/src/lib.rs
  echo 'fn main() {}' | tee tools/pinnedctl/src/main.rs >examples/copies.rs
  touch tests/api.rs
  cargo generate-lockfile --offline
}

everything_is_staged() {
  PATH=$(dirname "$CMAKE"):$PATH make package sim rust-programs
  test -d "target/$(rust_host)/release"
  for library in prefix/lib*/libpinned{.so.0,.a,_preload.so} prefix/lib*/python/pinned/_native.abi3.so sim/{old,modern}/libcuda.so.1; do
    nm build/$library | grep 'T pinned_nothing'
  done
  for program in prefix/bin/pinnedctl rust/api rust/copies; do "build/$program"; done
}

check_it_builds_with_cargo_build_target() {
  copy_the_build
  CARGO_BUILD_TARGET=$(rust_host) everything_is_staged
}

check_it_builds_with_a_target_in_cargos_configuration() {
  copy_the_build
  printf '[build]\ntarget = "%s"\n' "$(rust_host)" >>.cargo/config.toml
  everything_is_staged
}

test "$1" = --list || need cargo
run_check "$1"
