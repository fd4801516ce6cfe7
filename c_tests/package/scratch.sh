# Moves a test's script into an empty folder outside the checkout, which goes when the script ends.
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

skip() { echo "skipped: there is no $1"; exit 77; }
need() { command -v "$1" >/dev/null || skip "$1"; }
