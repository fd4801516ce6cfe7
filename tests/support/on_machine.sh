#!/usr/bin/env bash
# Runs a program, unless it or its machine is not there: on_machine.sh MACHINE TESTS PROGRAM [ARGUMENT...]
set -euo pipefail
test -x "$3" || { echo "skipped: there is no $3"; exit 77; }
test "$1" != gpu || "$2" --find-gpu || { echo "skipped: there is no GPU"; exit 77; }
exec "${@:3}"
