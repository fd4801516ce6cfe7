# Sets the tests of a cross build up for qemu-user.
list(GET CMAKE_CROSSCOMPILING_EMULATOR 0 emulator_name)
find_program(emulator_program ${emulator_name} REQUIRED)
set(emulator ${CMAKE_CROSSCOMPILING_EMULATOR})
set(launcher ${emulator})
set(time_limit 600)
add_compile_definitions(SWEEP_STRIDE=29)

# CTest reports these as not run. The reasons hold for qemu 7.2.
function(leave_out reason)
  foreach(name IN LISTS ARGN)
    message(NOTICE "Left out: ${name}, since ${reason}")
  endforeach()
  set(left_out ${left_out} ${ARGN} PARENT_SCOPE)
endfunction()

leave_out("qemu's own records of so many pages would fill the machine" six_hundred_gibibytes_are_pinned_in_chunks)
leave_out("qemu lacks process_vm_readv, which tells the library that an address would fault"
  a_bad_call_on_a_layout_is_refused_and_moves_nothing
  a_read_into_read_only_memory_names_its_entry_and_does_not_crash
  an_address_that_is_neither_on_the_gpu_nor_readable_is_refused)
leave_out("qemu ignores madvise, and reports success"
  a_forked_child_reads_a_region_only_if_asked
  a_page_that_the_system_withholds_is_an_error_and_no_signal
  a_query_reports_the_pages_that_the_kernel_counts
  killed_processes_leave_nothing_behind
  our_registered_regions_are_kept_from_a_child_and_the_callers_are_not
  threads_that_start_together_do_not_all_refuse_each_other
  where_mbind_is_refused_pages_are_touched_on_the_nodes_cpus)
leave_out("it measures the process's memory or threads, which include qemu's own"
  a_size_just_over_a_power_of_two_is_not_doubled
  a_thread_that_first_calls_in_its_last_destructor_leaks_no_cache
  nothing_happens_at_load_and_no_thread_outlives_a_call
  pools_and_threads_come_and_go_without_a_leak
  progress_rises_to_the_total_and_can_cancel_at_any_point)
leave_out("qemu ignores a limit on addresses" under_an_address_limit_the_program_keeps_its_addresses)
leave_out("qemu refuses PR_SET_THP_DISABLE" without_huge_pages_prefer_carries_on_and_require_fails)
leave_out("qemu fails a mapping of reserved huge pages" the_callers_reserved_huge_pages_need_no_headroom)
leave_out("it forbids files, and qemu writes /proc/self/maps to one" the_default_pool_needs_no_descriptor_and_no_file)
