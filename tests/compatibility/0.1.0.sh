#!/usr/bin/env bash
# The tests and examples of 0.1.0. They include its README's and its manual's code, and open its sample dump.
source "$(dirname "$0")/release.sh"
check_out 1545a0ffe052226e89ee65d92f9588496eadca0c

reword tests/api/buffers.rs "no whole number" "not a whole number"
reword tests/api/copier.rs "no whole number" "not a whole number"
reword tests/api/copier.rs "no range of" "not a range within"
reword tests/api/copier.rs "no range" "not a range"

# These assert that pinned_alloc or a fixed-slot pool gives mapped memory. They pass with PINNED_BACKING=mapped.
expect_mapped=(
  a_child_forked_before_first_use_works_fully
  a_full_node_is_refused_if_it_was_named_and_left_if_not
  a_query_agrees_with_the_driver
  initial_slots_are_registered_and_later_ones_mapped
  mapped_memory_makes_no_context
  the_default_pool_neither_hoards_nor_thrashes
)

# These assert what was changed on purpose.
changed=(
  a_flag_that_does_not_apply_is_refused                               # An unused bit is now PINNED_PAGEABLE_AT_LIMIT.
  a_random_batch_in_both_directions_arrives_by_every_route            # Small pageable entries are staged.
  a_registration_that_would_leak_is_never_tried                       # Linux 6.12 and 6.13 have no limit of 2 GiB.
  other_pools_give_up_idle_pieces_before_a_request_fails              # pinned_alloc frees idle registered memory too.
  pinnedctl_doctor_finds_the_backings_that_work                       # The default backing is registered.
  the_disk_is_asked_ahead_only_for_a_buffered_file_that_is_not_cached # A file is read in order, with no advice.
  the_driver_running_out_also_frees_idle_pieces_for_one_more_try      # It fails cuMemCreate, which is not called.
  the_libraries_export_exactly_the_header                             # There are more functions.
  sim.with_a_gpu_pageable_memory_is_given_only_where_allowed          # It fails cuMemCreate, which is not called.
)

# These build the release's own library, need a framework, or take minutes to fail every call in turn.
left_out=(add_subdirectory_builds_it _runs_the_main_job '\.(cccl|nixl|rmm|safetensors|shim|torch)' '\.every_.*_can_fail')

step "its Rust programs, built against today's crate"
doc_examples "$release"/src/{lib.rs,buffer/*.rs} >"$work/doc-examples.md"
make_crate "$release/docs/rust.md" "$work/doc-examples.md" <<END
dev-dependencies.bytes = "1"
dev-dependencies.futures-lite = { version = "2", default-features = false, features = ["std"] }
dev-dependencies.libc = "0.2"
dev-dependencies.tempfile = "3"
example = [{ name = "copies", path = "$release/examples/rust/copies.rs" }]
test = [{ name = "api", path = "$release/tests/api/main.rs" }]
END
build_rust_programs --test api --example copies
LD_LIBRARY_PATH=$SIM_DIR/modern run_cargo test --doc

step "its tests, built against its headers, with its Python package over today's library"
make_mixed_prefix
package=$(echo "$work"/prefix/lib*/python/pinned)
rm -r "$package" && cp -a "$release/python/pinned" "$package"
build_project c_tests its-headers "$work/prefix" -DSIM_DIR="$SIM_DIR" -DRUST_DIR="$work/rust"
run_tests its-headers . "$(any_of "${expect_mapped[@]}" "${changed[@]}" "${left_out[@]}")"
PINNED_BACKING=mapped run_tests its-headers "$(any_of "${expect_mapped[@]}")"

step "its C and C++ programs, built against today's headers"
build_project c_tests todays-headers "$PREFIX" -DSIM_DIR="$SIM_DIR"
# Its Python tests use the private names of its own package.
run_tests todays-headers '\.cpp|a_program_of_every_call|manual|the_demo|the_readme_example' \
  "$(any_of '\.python_' "${left_out[@]}")"

step "its Python names, in today's package"
python3 -B "$here/python_names.py" "$(dirname "$package")" "$PREFIX"/lib*/python
