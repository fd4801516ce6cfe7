#!/usr/bin/env bash
# Runs the NIXL example, and checks that it met the cases that it is there for: nixl.sh MACHINE EXAMPLE TESTS
set -euo pipefail
machine=$1 example=$2 tests=$3

skip() { echo "skipped: $1"; exit 77; }
fail() { echo "$1"; exit 1; }
expect() { grep -Eqx "$1" <<<"$output" || fail "no line matches: $1"; }
sizes() { sed -n "s/^$1 \([0-9]*\) MiB$/\1/p" <<<"$output" | sort -n; }

[[ $NIXL_DIR ]] || skip "there is no NIXL"
if [[ $machine == gpu ]]; then
  "$tests" --find-gpu || { [[ $? == 1 ]] && skip "there is no GPU"; } || fail "cannot look for a GPU"
fi

status=0
output=$(LD_LIBRARY_PATH=$NIXL_DIR${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} "$example") || status=$?
echo "$output"
((status == 0)) || fail "the example ended with status $status"

if [[ $machine == none ]]; then checked_on=CPU chunk=96; else checked_on=GPU chunk=32; fi
several='([2-9]|[1-9][0-9]+)'
expect "decode: every byte of 128 blocks is right on the $checked_on"
expect "decode: every byte of 6 blocks is right on the $checked_on"
for role in prefill decode; do
  expect "$role: registered 96 MiB"
  expect "$role: 128 blocks lie in $several regions, the first block in a chunk of $chunk MiB"
  expect "$role: 6 blocks lie in $several regions, .*"
  [[ $(grep -cx "$role: a trim left 0 regions" <<<"$output") == 2 ]] || fail "$role: a trim left a region"
  [[ $(sizes "$role: registered") == "$(sizes "$role: deregistered")" ]] ||
    fail "$role: the registrations do not pair up"
done
