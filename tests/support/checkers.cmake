# Sets the tests up for CHECKER, as cmake/checkers.cmake asks.
set(RUNTIME "" CACHE FILEPATH "The sanitizer's runtime, or the program that the tests run under")
set(LIB_DIR "" CACHE PATH "Holds the libraries as they were built for the checker")
set(time_limit 600)
add_compile_options(-g1)

if(CHECKER STREQUAL compute-sanitizer)
  find_package(pinned REQUIRED)
  set(time_limit 120)
  # The tests provoke errors of the driver's calls. The tool always prints a banner and a summary.
  set(launcher "${RUNTIME}" --tool memcheck --report-api-errors no --error-exitcode 99 --require-cuda-init no
    --target-processes application-only)
  set(failing_output "ERROR SUMMARY: [1-9]")
else()
  include("${source_root}/cmake/pinned-targets.cmake")
  pinned_add_targets("${source_root}/include" "${LIB_DIR}")
endif()

if(CHECKER STREQUAL asan)
  add_compile_options(-fsanitize=address -fno-omit-frame-pointer)
  set(checker_environment ASAN_OPTIONS=allow_addr2line=1:detect_stack_use_after_return=1)
elseif(CHECKER STREQUAL tsan)
  add_compile_options(-fsanitize=thread)
  add_compile_definitions(SWEEP_STRIDE=11)
  set(checker_environment TSAN_OPTIONS=allow_addr2line=1:halt_on_error=1:atexit_sleep_ms=0)
elseif(CHECKER STREQUAL valgrind)
  add_compile_definitions(SWEEP_STRIDE=29)
  # Without fair scheduling, a thread that spins can starve the one that it waits for.
  set(launcher "${RUNTIME}" --quiet --error-exitcode=99 --exit-on-first-error=yes --fair-sched=yes
    --show-leak-kinds=definite --errors-for-leak-kinds=definite --vgdb=no
    "--suppressions=${source_root}/c_tests/valgrind.supp")
  set(checker_environment VALGRIND_OPTS=--leak-check=full)
endif()

if(CHECKER MATCHES "^[at]san$")
  # Instrumented code draws false warnings from GCC, and the ordinary build has the true ones.
  add_compile_options(-w)
  # The program holds the runtime, and exports it to the library and the simulated driver.
  string(APPEND CMAKE_EXE_LINKER_FLAGS " -Wl,--whole-archive \"${RUNTIME}\" -Wl,--no-whole-archive"
    " -rdynamic -Wl,--no-as-needed -pthread -ldl -lm -lrt -lgcc_s")
endif()

# CTest reports these as not run.
function(leave_out checkers name reason)
  if(CHECKER IN_LIST checkers)
    message(NOTICE "Left out: ${name}, since ${reason}")
    set(left_out ${left_out} ${name} PARENT_SCOPE)
  endif()
endfunction()

set(resident "it measures resident memory, which includes the checker's own")
leave_out("asan;tsan;valgrind" a_thread_that_first_calls_in_its_last_destructor_leaks_no_cache "${resident}")
leave_out("asan;tsan;valgrind" pools_and_threads_come_and_go_without_a_leak "${resident}")
leave_out("asan;tsan;valgrind" a_size_just_over_a_power_of_two_is_not_doubled "${resident}")
foreach(name ten_times_the_buffers_in_a_batch_cost_ten_times_the_work a_repeated_batch_reuses_the_lists_of_the_one_before)
  leave_out("tsan;valgrind" ${name} "it replaces C functions that the checker has replaced")
endforeach()
foreach(name many_small_blocks_take_few_mappings_and_waste_little a_long_churn_stays_bounded)
  leave_out(tsan ${name} "it counts mappings, and the checker makes its own")
endforeach()
leave_out(tsan nothing_happens_at_load_and_no_thread_outlives_a_call "it counts threads, and the checker has one")
leave_out(tsan six_hundred_gibibytes_are_pinned_in_chunks "it takes many minutes")
leave_out(valgrind six_hundred_gibibytes_are_pinned_in_chunks "valgrind has too few addresses")
leave_out("tsan;valgrind;compute-sanitizer" a_middling_upload_is_staged_only_right_after_another_copy
  "under the checker no call follows another soon enough")
leave_out(valgrind what_cannot_be_shared_safely_is_refused "valgrind changes the error of a refused mmap")
foreach(name
    the_limit_is_read_as_people_type_it
    the_variable_says_what_auto_means
    a_correct_program_has_no_findings_and_keeps_its_limits
    an_overrun_is_reported_at_the_release
    an_overrun_by_the_gpu_is_reported_once_the_copy_has_run
    a_pending_block_is_not_poisoned_under_its_copy
    a_freed_block_is_poisoned_held_back_and_watched
    leaks_are_reported_at_exit
    findings_reach_the_log_callback_too
    caches_stay_reachable_where_membarrier_is_refused
    a_child_forked_before_first_use_works_fully
    frees_from_destructors_and_atexit_with_copies_pending_are_silent
    a_process_exits_only_once_the_spare_thread_has_left_the_driver
    another_ranks_mapped_memory_counts_until_that_rank_ends
    another_process_maps_and_pins_a_pools_blocks
    killed_processes_leave_nothing_behind)
  leave_out(compute-sanitizer ${name} "it starts CUDA in a forked child, which then hangs")
endforeach()
leave_out(compute-sanitizer each_thread_has_its_own_per_thread_stream
  "under the tool an event may pass a little after its stream")
leave_out(compute-sanitizer a_recycled_stream_handle_does_not_answer_for_the_old_stream
  "the tool makes cuStreamDestroy wait for the stream's kernel")
leave_out(compute-sanitizer two_registrations_may_meet_inside_one_load_of_the_kernel
  "the tool reports a load that spans two registrations, though all its bytes are registered")
foreach(name
    a_block_used_on_several_streams_waits_for_the_last
    a_caller_that_waits_never_yields_its_cpu
    a_layout_is_destroyed_without_a_wait_and_its_memory_waits_for_every_stream
    a_pool_finds_the_one_finished_stream_among_many_before_it_grows
    blocks_that_are_freed_together_keep_their_own_uses_and_survive_a_bad_one
    random_programs_agree_with_the_model)
  leave_out(compute-sanitizer ${name} "the tool runs one kernel at a time, so a stream that is held up stops the others")
endforeach()

# These are checked for everything but leaks.
set(leaking
  # A forked child lacks the threads that hold some of its memory.
  a_child_forked_amid_allocations_gets_forked_and_never_hangs
  a_forked_child_reads_a_region_only_if_asked
  rust_a_forked_child_is_refused_and_its_drops_do_nothing
  cpp_without_exceptions_every_call_that_can_fail_reports_it
  # The leak check cannot stop a process that has changed its user.
  a_file_that_mincore_lies_about_counts_as_absent
  # The test itself forgets something.
  rust_cudarcs_copy_on_a_green_stream_is_recorded
  rust_our_own_calls_take_a_green_stream
  rust_a_forgotten_future_keeps_only_its_block
  rust_a_forgotten_registration_keeps_its_memory_under_a_copy
  rust_a_stream_that_joins_a_capture_within_a_copy_frees_nothing_under_the_graph
  # The library gives up what the GPU may still use, or an event that has failed.
  rust_an_owner_that_a_graph_uses_is_neither_given_back_nor_freed
  rust_a_copy_that_cannot_be_marked_or_waited_for_is_quarantined
  rust_a_copy_whose_event_is_not_recorded_is_quarantined_and_the_next_is_followed)
