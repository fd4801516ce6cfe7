# The installed preload library, mostly under `pinnedctl run`. The harness is that of pinnedctl's tests.
get_filename_component(tool "${include_dir}/../bin/pinnedctl" ABSOLUTE)

function(add_preload_tests script)
  set(command python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/${script}")
  add_tests(LIST ${command} --list PREFIX preload_ COMMAND ${command} <MACHINE> <NAME>
    ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/pinnedctl" "PINNEDCTL=${tool}" "PRELOAD=${preload_library}"
      "LIVE=$<TARGET_FILE:live_report>" "RANDOM_CALLS=$<TARGET_FILE:random_calls>"
      "LINKED_CALLS=$<TARGET_FILE:linked_calls>" "NEIGHBOUR=$<TARGET_FILE:neighbour>"
      "PINS_WHEN_LOADED=$<TARGET_FILE:pins_when_loaded>" "CC=${CMAKE_C_COMPILER}")
endfunction()

foreach(subject differential lookups run summary)
  add_preload_tests(test_${subject}.py)
endforeach()
if(FRAMEWORKS)
  set(label framework)
  add_preload_tests(test_frameworks.py)
endif()
