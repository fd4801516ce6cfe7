# Moves a test's script into an empty folder outside the checkout, which goes when the script ends.
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

skip() { echo "skipped: there is no $1"; exit 77; }
need() { command -v "$1" >/dev/null || skip "$1"; }
rust_host() { rustc -vV | sed -n 's/^host: //p'; }

# Puts first on PATH an nvcc of a version that cudarc does not know. It leaves the file nvcc.ran when it is run.
add_future_nvcc() {
  mkdir "$scratch/future"
  cat >"$scratch/future/nvcc" <<END
#!/bin/sh
touch "$scratch/nvcc.ran"
printf 'nvcc\nCopyright\nBuilt\nCuda compilation tools, release 99.9, V99.9.1\n'
END
  chmod +x "$scratch/future/nvcc"
  PATH=$scratch/future:$PATH
  unset CUDARC_CUDA_VERSION
}

# Runs the script's function check_NAME, or names them all: run_check NAME | --list
run_check() {
  if test "$1" = --list; then
    for check in $(compgen -A function check_); do echo "${check#check_}"; done
  else
    "check_$1"
  fi
}
