#!/usr/bin/env bash
# Builds the headers with the toolkit's nvcc and CCCL, and runs a kernel: nvcc.sh INCLUDE_FOLDER LIBRARY_FOLDER
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
PATH=$PATH:/usr/local/cuda/bin
command -v nvcc || { echo "skipped: there is no nvcc"; exit 77; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

flags=(-I"$1" -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE -Werror all-warnings -Xcompiler -Wall,-Wextra,-Werror)
nvcc -std=c++20 "${flags[@]}" -x cu -c "$here/../cpp/instances.cpp"
nvcc -std=c++17 "${flags[@]}" -Xcompiler -fno-exceptions -x cu -c "$here/../cpp/instances.cpp"
nvcc -std=c++17 "${flags[@]}" "$here/kernel.cu" -L"$2" -lpinned -o kernel
LD_LIBRARY_PATH=$2${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} ./kernel
