#!/usr/bin/env bash
# Runs a fuzzer, and prints its last figures or its failure: run.sh BUILD_FOLDER NAME [LIBFUZZER_ARGUMENT...]
# Its corpus, its log and any input that fails stay in BUILD_FOLDER/fuzz.
set -euo pipefail
out=$1/fuzz name=$2
corpora=("$out/corpus/$name")
mkdir -p "${corpora[0]}"
seeds=$(dirname "$0")/seeds/$name
if test -d "$seeds"; then corpora+=("$seeds"); fi

if ! RUST_BACKTRACE=0 SIM_DIR=$1/sim "$out/bin/$name" "${corpora[@]}" "${@:3}" -timeout=60 \
  -artifact_prefix="$out/$name-" >"$out/$name.log" 2>&1; then
  grep -v $'^#[0-9]*\t' "$out/$name.log" | tail -n 60
  exit 1
fi
echo "$name: $(grep DONE "$out/$name.log")"
