// Machines whose driver is missing, old or failing, and what the log says about them.
#include "support/test.hpp"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static std::vector<std::string> warnings;

static void collect_warnings() {
  auto callback = [](uint32_t level, const char *message, void *lines) {
    if (level == PINNED_LOG_WARNING) static_cast<std::vector<std::string> *>(lines)->push_back(message);
  };
  OK(pinned_set_log_callback(callback, &warnings));
}

// Makes RLIMIT_MEMLOCK bind, for root too.
static void limit_locked_memory(rlim_t bytes) {
  __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  __user_cap_data_struct capabilities[2] = {};
  CHECK(syscall(SYS_capget, &header, capabilities) == 0);
  capabilities[0].effective &= ~(1u << CAP_IPC_LOCK);
  CHECK(syscall(SYS_capset, &header, capabilities) == 0);
  const rlimit limit = {bytes, bytes};
  if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0) skip("RLIMIT_MEMLOCK is too low");
}

static void check_fallback(const char *cause) {
  collect_warnings();
  char *block = allocate(4 * KiB);
  CHECK_EQ(query(block).backing, PINNED_BACKING_OS_LOCKED);
  CHECK_EQ(process_bytes("VmLck"), process_stats().held_bytes);
  CHECK(warnings.size() == 1 && warnings[0].find(cause) != std::string::npos);

  void *refused = nullptr;
  REFUSED(pinned_alloc(4 * KiB, PINNED_REQUIRE_CUDA, &refused), NO_DRIVER, cause);
  REFUSED(pinned_register(&refused, sizeof refused, PINNED_REQUIRE_CUDA), NO_DRIVER, cause);
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  pinned_pool_t *pool = nullptr;
  for (uint32_t backing : {PINNED_BACKING_MAPPED, PINNED_BACKING_REGISTERED, PINNED_BACKING_HOST_ALLOC}) {
    config.backing = backing;
    REFUSED(pinned_pool_create(&config, &pool), NO_DRIVER, cause);
  }
  OK(pinned_free(block));
  OK(pinned_trim(0, nullptr));
  CHECK_EQ(process_bytes("VmLck"), 0);
}

TEST(with_no_driver_memory_is_locked_by_the_os, NONE) { check_fallback("no usable CUDA GPU"); }

TEST(a_driver_that_lacks_a_needed_call_counts_as_none, HOLLOW) { check_fallback("lacks cuDeviceGetCount"); }

TEST(a_driver_that_cannot_be_loaded_for_lack_of_descriptors_is_tried_again, GPU) {
  if (access("/dev/nvidiactl", F_OK) != 0) skip("the GPU has no device file of its own");
  rlimit before, none;
  getrlimit(RLIMIT_NOFILE, &before);
  none = {0, before.rlim_max};
  CHECK(setrlimit(RLIMIT_NOFILE, &none) == 0);
  void *block = nullptr;
  REFUSED(pinned_alloc(1, 0, &block), OUT_OF_MEMORY, "ulimit -n");
  CHECK(setrlimit(RLIMIT_NOFILE, &before) == 0);
  CHECK_EQ(query(allocate(1)).backing, PINNED_BACKING_REGISTERED);
}

TEST(the_toolkits_stub_counts_as_no_driver, SIM) {
  setenv("SIM_INIT", "34", 1);
  check_fallback("CUDA_ERROR_STUB_LIBRARY");
}

TEST(a_driver_with_no_gpu_counts_as_none, SIM) {
  setenv("SIM_DEVICES", "0", 1);
  check_fallback("CUDA_ERROR_NO_DEVICE");
}

TEST(a_start_that_fails_with_a_code_from_the_future_counts_as_no_driver, SIM) {
  setenv("SIM_INIT", "123456", 1);
  check_fallback("an unknown error (123456)");
}

TEST(an_error_code_from_the_future_is_passed_on, SIMS) {
  Pool pool;
  sim::fail("cuMem", 123456);
  void *refused = nullptr;
  REFUSED(pinned_pool_acquire(pool, 1, &refused), CUDA, "an unknown error (123456)");
  CHECK_EQ(pinned_last_cuda_error(), 123456);
  sim::heal();
  pool.release(pool.acquire(1));
}

TEST(a_driver_that_cannot_map_host_memory_says_so, OLD) {
  pinned_alloc_options_t options = PINNED_INIT(pinned_alloc_options_t);
  options.backing = PINNED_BACKING_MAPPED;
  void *refused = nullptr;
  REFUSED(pinned_alloc_with(1, &options, &refused), UNSUPPORTED, "cannot map host memory");
}

TEST(an_unsupported_backing_gives_way_to_the_next, SIM) {
  Pool pool;
  sim::fail("cuMemCreate", cu::not_supported);
  char *registered = pool.acquire(2 * MiB);
  sim::fail("cuMemHostRegister", cu::not_supported);
  char *last_resort = pool.acquire(2 * MiB);
  CHECK_EQ(query(registered).backing, PINNED_BACKING_REGISTERED);
  CHECK_EQ(query(last_resort).backing, PINNED_BACKING_HOST_ALLOC);
  pool.release(registered);
  pool.release(last_resort);
}

TEST(past_the_lock_limit_memory_is_pageable_and_says_so, NONE) {
  limit_locked_memory(MiB);
  collect_warnings();
  char *locked = allocate(64 * KiB), *pageable = allocate(8 * MiB), *more = allocate(8 * MiB);
  CHECK_EQ(query(locked).backing, PINNED_BACKING_OS_LOCKED);
  CHECK_EQ(query(pageable).backing, PINNED_BACKING_PAGEABLE);
  const pinned_stats_t stats = process_stats();
  CHECK_EQ(stats.held_bytes - stats.pageable_bytes, process_bytes("VmLck"));
  CHECK(warnings.size() == 2 && warnings[1].find("RLIMIT_MEMLOCK is 1 MiB") != std::string::npos);

  pinned_alloc_options_t options = PINNED_INIT(pinned_alloc_options_t);
  options.backing = PINNED_BACKING_OS_LOCKED;
  void *refused = nullptr;
  REFUSED(pinned_alloc_with(8 * MiB, &options, &refused), OUT_OF_MEMORY, "ulimit -l");
  for (char *block : {locked, pageable, more}) OK(pinned_free(block));
}

TEST(with_a_gpu_pageable_memory_is_given_only_where_allowed, SIMS) {
  OK(pinned_free(allocate(1)));
  OK(pinned_trim(0, nullptr));
  sim::fail("cuMemHostRegister", cu::out_of_memory);
  char *block = allocate(100, PINNED_ALLOW_PAGEABLE);
  CHECK_EQ(query(block).backing, PINNED_BACKING_PAGEABLE);
  CHECK_EQ(process_stats().pageable_bytes, process_stats().held_bytes);
  OK(pinned_free(block));
  void *refused = nullptr;
  REFUSED(pinned_alloc(100, 0, &refused), OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY");
}

TEST(the_variable_can_require_cuda, NONE) {
  setenv("PINNED_REQUIRE_CUDA", "1", 1);
  void *refused = nullptr;
  pinned_pool_t *pool = nullptr;
  REFUSED(pinned_alloc(1, PINNED_ALLOW_PAGEABLE, &refused), NO_DRIVER, "unset PINNED_REQUIRE_CUDA");
  REFUSED(pinned_pool_create(nullptr, &pool), NO_DRIVER, "unset PINNED_REQUIRE_CUDA");
}

TEST(a_variable_that_makes_no_sense_is_named, ANY) {
  setenv("PINNED_REQUIRE_CUDA", "perhaps", 1);
  void *refused = nullptr;
  REFUSED(pinned_alloc(1, 0, &refused), INVALID_ARGUMENT, "PINNED_REQUIRE_CUDA is \"perhaps\"");
}

TEST(a_gpu_that_does_not_exist_is_refused, CUDA) {
  pinned_alloc_options_t options = PINNED_INIT(pinned_alloc_options_t);
  options.gpu_kind = PINNED_GPU_ORDINAL, options.gpu = 64;
  void *refused = nullptr;
  REFUSED(pinned_alloc_with(1, &options, &refused), INVALID_ARGUMENT, "no GPU 64");
}

TEST(the_log_callback_may_call_the_library, ANY) {
  static Pool *pool = new Pool;
  static int lines = 0;
  auto callback = [](uint32_t level, const char *, void *) {
    if (level == PINNED_LOG_INFO && lines++ == 0) pool->release(pool->acquire(8 * MiB));
    pool->stats();
  };
  OK(pinned_set_log_callback(callback, nullptr));
  pool->release(pool->acquire(1));
  CHECK_EQ(lines, 2);
  OK(pinned_set_log_callback(nullptr, nullptr));
  delete pool;
  CHECK_EQ(lines, 2);
}
