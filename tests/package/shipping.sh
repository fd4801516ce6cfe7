#!/usr/bin/env bash
# Gets the library as a user would, and pools memory and copies through it: shipping.sh MACHINE WAY
set -euo pipefail
source "$(dirname "$0")/../support/scratch.sh"

# Commits the files of the checkout, as they are now, to a repository in the scratch folder.
publish() {
  need cargo
  git -C "$SOURCE" rev-parse 2>/dev/null || skip "git checkout"
  git init --quiet --initial-branch main published
  git -C "$SOURCE" ls-files -z --cached --others --exclude-standard |
    tar --create --directory "$SOURCE" --ignore-failed-read --null --files-from - | tar --extract --directory published
  git -C published add --all
  git -C published -c user.name=test -c user.email= -c commit.gpgsign=false commit --quiet --message "A snapshot"
}

run_the_job() {
  cp -r "$here/job" "$SOURCE/examples/driver.hpp" .
  "$CMAKE" -S job -B build "$@"
  "$CMAKE" --build build
  test "$(build/job_pinned)" = "right"
  test "$(build/job_static)" = "right"
}

the_archive() {
  (cd "$(dirname "$ARCHIVE")" && sha256sum --check "$ARCHIVE.sha256")
  mkdir "with a space"
  tar --extract --file "$ARCHIVE" --directory "with a space"
  prefix="$scratch/with a space/$(basename "$ARCHIVE" .tar.gz)"
  run_the_job -DCMAKE_PREFIX_PATH="$prefix"
  ldd build/job_pinned | grep -F "$prefix"
  "$prefix/bin/pinnedctl" doctor
  test "$("$prefix/bin/pinnedctl" run -- build/job_pinned 2>&1)" = "right"
  PYTHONPATH=$(echo "$prefix"/lib*/python) python3 -c 'import pinned; print(pinned.stats())'
}

# This is the one fresh build of the real library, so it also has an unknown nvcc and a named target.
fetch_content() {
  publish
  add_future_nvcc
  export CARGO_BUILD_TARGET=$(rust_host)
  # Optimising would take minutes, and has no bearing on the packaging.
  export CARGO_PROFILE_RELEASE_OPT_LEVEL=0
  run_the_job -DREPOSITORY="file://$scratch/published"
}

# The program picks cudarc's features, and has a shared library of its own. With a version picked, nvcc plays no part.
a_cargo_git_dependency() {
  publish
  add_future_nvcc
  export CARGO_BUILD_TARGET=$(rust_host)
  mkdir -p app/src
  cd app
  cp "$SOURCE/examples/rust/copies.rs" src/main.rs
  cp "$SOURCE/Cargo.lock" .
  echo 'pub use pinned::Pool;' >src/lib.rs
  cat >Cargo.toml <<END
package = { name = "app", edition = "2024" }
lib = { name = "plugin", crate-type = ["cdylib"] }
profile.dev.debug = false

[dependencies]
pinned = { git = "file://$scratch/published" }
cudarc = { version = "0.19", default-features = false }
END
  unset CARGO_TARGET_DIR
  cargo build --features cudarc/cuda-12080,cudarc/default,cudarc/f16
  "target/$CARGO_BUILD_TARGET/debug/app"
  test -z "$(readelf --dynamic "target/$CARGO_BUILD_TARGET/debug/libplugin.so" | grep SONAME)"
  mkdir -p toolkit/lib64
  CUDA_HOME=$PWD/toolkit cargo check --features cudarc/cuda-11040,cudarc/dynamic-linking
}

test "$1" != gpu || "$TESTS" --find-gpu || skip GPU
"$2"
