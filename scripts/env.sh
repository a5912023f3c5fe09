# shellcheck shell=bash
# Sourced by the other scripts. It changes to the repository's root, and adds the tools that
# scripts/setup installed to PATH. scripts/gpu/environment.py has the same defaults.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
export TOOLS=${FUSED_ADAM_TOOLS:-$HOME/.cache/fused-adam}
export TARGET=${CARGO_TARGET_DIR:-$PWD/target}
export PATH=$TOOLS/cuda/bin:$PATH

fail() {
  echo "$0: $*" >&2
  exit 1
}

print_path_without_nvcc() {
  local directory
  tr : '\n' <<<"$PATH" | while read -r directory; do
    [[ -x $directory/nvcc ]] || echo "$directory"
  done | paste -sd:
}

# print_first_rust_block MARKDOWN_FILE
print_first_rust_block() {
  # shellcheck disable=SC2016 # The backticks are Markdown's.
  sed -n '/^```rust/,$ { /^```$/q; /^```/!p; }' "$1"
}

# print_torch_directory PYTHON: reads the package metadata, because importing torch takes seconds.
print_torch_directory() {
  "$1" -c 'import importlib.metadata as m; print(m.distribution("torch").locate_file("torch"))'
}
