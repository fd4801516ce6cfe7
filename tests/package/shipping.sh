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

build_the_job() {
  cp -r "$here/job" "$SOURCE/examples/driver.hpp" .
  "$CMAKE" -S job -B build "$@"
  "$CMAKE" --build build
}

run_the_job() {
  build_the_job "$@"
  test "$(${EMULATOR-} build/job_pinned)" = "right"
  test "$(${EMULATOR-} build/job_static)" = "right"
}

# Sets `prefix` to where it is.
unpack_the_archive() {
  (cd "$(dirname "$ARCHIVE")" && sha256sum --check "$ARCHIVE.sha256")
  mkdir "with a space"
  tar --extract --file "$ARCHIVE" --directory "with a space"
  prefix="$scratch/with a space/$(basename "$ARCHIVE" .tar.gz)"
}

the_archive() {
  unpack_the_archive
  run_the_job -DCMAKE_PREFIX_PATH="$prefix"
  ldd build/job_pinned | grep -F "$prefix"
  "$prefix/bin/pinnedctl" doctor
  test "$("$prefix/bin/pinnedctl" run -- build/job_pinned 2>&1)" = "right"
  PYTHONPATH=$(echo "$prefix"/lib*/python) python3 -c 'import pinned; print(pinned.stats())'
}

the_cross_built_archive() {
  unpack_the_archive
  run_the_job -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_TOOLCHAIN_FILE="$TOOLCHAIN"
  $EMULATOR "$prefix/bin/pinnedctl" doctor
}

pip() { PYTHONPATH=$TOOLS/pip python3 -m pip "$@"; }

# Installs into a new virtual environment, which has nothing else, and enters it. The arguments are pip's.
install_in_a_new_environment() {
  python3 -m venv --without-pip environment
  unset PYTHONPATH
  PATH=$(dirname "$CMAKE"):$PATH pip --python environment/bin/python install --no-deps "$@"
  PATH=$scratch/environment/bin:$PATH
}

# Prints the environment and the ignored signals that a program starts with, behind the command in the arguments.
inheritance() {
  env --ignore-environment PATH="$PATH" odd.name=1 "$@" env | grep -Ev '^(LD_PRELOAD|ASAN_OPTIONS)=' | sort
  for signal in PIPE XFSZ; do
    for handling in default ignore; do
      env --$handling-signal=$signal "$@" sh -c "ulimit -c 0; kill -$signal \$\$" && echo "$signal is ignored" || echo $?
    done
  done
}

use_the_environment() {
  python3 -c 'import importlib.metadata, importlib.util, pinned
assert not importlib.util.find_spec("numpy") and importlib.metadata.requires("libpinned") == ["numpy"]
assert importlib.metadata.version("libpinned") == pinned.__version__'
  test -f "$(python3 -c 'import pinned; print(pinned.get_include())')/pinned.hpp"
  run_the_job -Dpinned_DIR="$(python3 -c 'import pinned; print(pinned.get_cmake_dir())')"
  ldd build/job_pinned | grep -F "$scratch/environment"

  test "$(command -v pinnedctl)" = "$scratch/environment/bin/pinnedctl"
  pinnedctl doctor
  test "$(pinnedctl run -- build/job_pinned 2>&1)" = "right"
  inheritance >alone
  inheritance pinnedctl run -- | diff alone -

  test "$(PYTHONPATH=$numpy python3 job/job.py)" = "right"
  test "$(PYTHONPATH=$numpy pinnedctl run -- python3 job/job.py)" = "right"
}

# Sets `numpy` to a folder that has it.
find_numpy() {
  numpy=$(PYTHONPATH=$TOOLS/numpy python3 -c 'import numpy; print(numpy.__path__[0] + "/..")') || skip numpy
}

the_wheel() {
  test -f "$WHEEL" || skip wheel
  find_numpy
  # pip's other layout, in which the program is not beside a folder `lib`.
  pip install --no-deps --no-index --no-compile --target folder "$WHEEL"
  folder/bin/pinnedctl run -- grep -F "$scratch/folder/pinned/lib/libpinned_preload.so" /proc/self/maps
  "$CC" -Ifolder/pinned/include "$here/c99.c" -Lfolder/pinned/lib -lpinned -o program
  readelf --dynamic program | grep 'NEEDED.*libpinned\.so\.0'

  # pinnedctl has to pass over an earlier installation for another Python.
  mkdir -p environment/lib/python3.9/site-packages/pinned/lib
  touch environment/lib/python3.9/site-packages/pinned/lib/libpinned_preload.so
  install_in_a_new_environment --no-index "$WHEEL"
  use_the_environment
}

pip_from_a_git_url() {
  publish
  find_numpy
  install_in_a_new_environment "git+file://$scratch/published"
  use_the_environment
}

pip_from_the_sdist() {
  need cargo
  find_numpy
  CARGO_PROFILE_RELEASE_OPT_LEVEL=0 install_in_a_new_environment "$SDIST"
  use_the_environment
}

# Makes the package with this value of its option `shared`, and builds the job with it.
build_the_job_with_conan() {
  publish
  export CONAN_HOME=$scratch/conan PYTHONPATH=$TOOLS/conan PATH=$(dirname "$CMAKE"):$TOOLS/conan/bin:$PATH
  conan profile detect
  CARGO_PROFILE_RELEASE_OPT_LEVEL=0 conan create published --no-remote --options "pinned/*:shared=$1"
  rm -rf published
  conan install --requires 'pinned/[*]' --no-remote --options "pinned/*:shared=$1" --output-folder generated \
    --generator CMakeDeps --generator CMakeToolchain --generator VirtualRunEnv
  build_the_job -DCMAKE_TOOLCHAIN_FILE="$scratch/generated/conan_toolchain.cmake" -DCMAKE_BUILD_TYPE=Release "${@:2}"
}

conan_shared() {
  build_the_job_with_conan True -DKINDS=pinned
  ldd build/job_pinned | grep -F "$CONAN_HOME"
  test "$(sh -c '. generated/conanrun.sh && pinnedctl run -- build/job_pinned' 2>&1)" = "right"
}

conan_static() {
  build_the_job_with_conan False
  for job in build/job_{pinned,static}; do
    test -z "$(ldd $job | grep libpinned)"
    test "$($job)" = "right"
  done
}

# In `make test` this is the one fresh build of the real library, so it also has an unknown nvcc and a named target.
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
