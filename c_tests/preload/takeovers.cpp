// Driver calls under the preload library. The program links the library too, and so sees takeovers in its statistics.
#include "support/gpu.hpp"

#include <csignal>
#include <filesystem>
#include <fstream>
#include <sys/mman.h>
#include <unistd.h>

namespace cu {
CU_DECLARE(MemcpyHtoD, _v2, DevicePointer, const void *, size_t)
CU_DECLARE(MemcpyBatchAsync, _v2, void **, void **, size_t *, size_t, int *, size_t *, size_t, Stream)
CU_DECLARE(DevicePrimaryCtxRelease, _v2, int)
} // namespace cu

namespace {

constexpr size_t large = 4 * MiB, staging = 64 * MiB;

char *host_alloc(size_t size) {
  void *block = nullptr;
  CU(MemHostAlloc(&block, size, 0));
  return static_cast<char *>(block);
}

bool is_taken_over(const void *pointer) {
  pinned_info_t info = PINNED_INIT(pinned_info_t);
  return pinned_query(pointer, &info) == PINNED_OK;
}

bool primary_is_active() {
  unsigned flags = 0;
  int active = 0;
  CU(DevicePrimaryCtxGetState(0, &flags, &active));
  return active;
}

std::vector<char> filled(size_t size, uint64_t seed) {
  std::vector<char> bytes(size);
  fill(bytes.data(), size, seed);
  return bytes;
}

void upload_and_check(Lane &lane, uint64_t seed) {
  lane.upload(filled(large, seed).data(), large);
  CHECK(lane.received(large, seed));
}

// The masks of blocked signals of the copiers' threads.
std::vector<uint64_t> worker_masks() {
  std::vector<uint64_t> masks;
  for (const auto &task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    std::string word, name;
    status >> word >> name;
    while (name == "pinned-copy" && status >> word)
      if (word == "SigBlk:") status >> std::hex >> masks.emplace_back();
  }
  return masks;
}

} // namespace

TEST(takeovers_count_in_the_one_budget_of_the_process, MODERN) {
  CHECK(cu::use_gpu());
  char *block = host_alloc(large), *own = map_untouched(large);
  CU(MemHostRegister(own, large, 0));
  CHECK_EQ(process_stats().in_use_bytes, large);
  CHECK_EQ(process_stats().registered_bytes, large);
  CU(MemHostUnregister(own));
  CHECK_EQ(process_stats().registered_bytes, 0);
  CHECK(is_taken_over(block));
}

TEST(the_driver_does_what_the_limit_refuses, MODERN) {
  CHECK(cu::use_gpu());
  OK(pinned_set_limit(large));
  char *first = host_alloc(large), *second = host_alloc(large), *own = map_untouched(large);
  CU(MemHostRegister(own, large, 0));
  CHECK(is_taken_over(first) && !is_taken_over(second) && !is_taken_over(own));
  Lane lane(large);
  upload_and_check(lane, 1);
  CHECK_EQ(process_stats().held_bytes, large);
  CU(MemFreeHost(second));
  CU(MemHostUnregister(own));
}

TEST(the_programs_own_calls_to_the_library_are_not_taken_over_again, MODERN) {
  CHECK(cu::use_gpu());
  char *block = allocate_with(large, [](auto &it) { it.backing = PINNED_BACKING_HOST_ALLOC; }),
       *own = map_untouched(large);
  OK(pinned_register(own, large, 0));
  CHECK_EQ(process_stats().in_use_blocks, 1);
  CHECK_EQ(process_stats().registered_bytes, large);
  OK(pinned_free_sync(block));
  OK(pinned_unregister(own));
}

TEST(memory_that_is_allocated_again_reads_as_zero_and_a_child_keeps_the_old, MODERN) {
  CHECK(cu::use_gpu());
  char *block = host_alloc(large);
  for (int round = 0; round < 4; round++) {
    CHECK(is_taken_over(block) && std::count(block, block + large, 0) == large);
    fill(block, large, 1);
    CU(MemFreeHost(block));
    block = host_alloc(large);
  }
  fill(block, large, 2);
  int go[2];
  CHECK(pipe(go) == 0);
  std::thread parent([&] {
    char byte = 0;
    CHECK(cu::use_gpu() && read(go[0], &byte, 1) == 1);
    CU(MemFreeHost(block));
    fill(host_alloc(large), large, 3);
  });
  passes_in_child([&] {
    CHECK(write(go[1], "", 1) == 1);
    std::this_thread::sleep_for(200ms);
    CHECK(holds(block, large, 2));
    CHECK(cu::MemFreeHost(block) != 0);
    std::_Exit(0);
  });
  parent.join();
}

TEST(a_free_and_an_unregistration_wait_for_every_stream, MODERN) {
  CHECK(cu::use_gpu());
  Lane lane;
  for (const bool frees : {true, true, true, false}) {
    char *memory = frees ? host_alloc(large) : map_untouched(large);
    if (!frees) CU(MemHostRegister(memory, large, 0));
    CHECK(is_taken_over(memory));
    lane.hold_up();
    const ResumeSoon resume(lane);
    frees ? CU(MemFreeHost(memory)) : CU(MemHostUnregister(memory));
    CHECK(resume.happened());
  }
}

TEST(first_calls_beside_a_stuck_stream_do_not_wait_for_it, MODERN) {
  CHECK(cu::use_gpu());
  Lane stuck, lane(large);
  stuck.hold_up();
  CHECK(is_taken_over(host_alloc(large)));
  upload_and_check(lane, 1);
  CHECK_EQ(process_stats().in_use_bytes, large + staging);
  CHECK(stuck.is_busy());
  stuck.finish();
}

TEST(a_copy_that_the_driver_only_queues_does_not_wait_for_its_stream, MODERN) {
  CHECK(cu::use_gpu());
  constexpr size_t size = 48 * MiB;
  Lane lane(size);
  std::vector<char> bytes = filled(size, 1);
  void *host = bytes.data(), *device = reinterpret_cast<void *>(lane.buffer);
  const auto batch = [&](void *to, void *from, size_t sizes = 48 *MiB) {
    size_t first = 0;
    int any_order[6] = {3};
    CU(MemcpyBatchAsync(&to, &from, &sizes, 1, any_order, &first, 1, lane));
  };
  // The driver may load a kernel at its first batch, which waits. This one is too small to be taken over.
  batch(device, host, MiB);
  CU(StreamSynchronize(lane));
  batch(device, host);
  CHECK_EQ(process_stats().in_use_bytes, staging);

  lane.hold_up();
  lane.upload(filled(2 * MiB, 2).data(), 2 * MiB);
  lane.finish();
  CHECK(lane.received(2 * MiB, 2));
  for (const bool up : {true, false}) {
    lane.hold_up();
    up ? batch(device, host) : batch(host, device);
    lane.finish();
    CHECK(up || holds(host, size, 1));
    std::fill(bytes.begin(), bytes.end(), 0);
  }
}

TEST(a_synchronous_upload_reads_what_earlier_work_has_written, MODERN) {
  CHECK(cu::use_gpu());
  Lane lane(large, 0u);
  std::vector<char> source(large);
  upload_and_check(lane, 2);
  CU(LaunchHostFunc(
      lane, [](void *source) { std::this_thread::sleep_for(50ms), fill(source, large, 1); }, source.data()));
  CU(MemcpyHtoD(lane.buffer, source.data(), large));
  CHECK(lane.received(large, 1));
}

TEST(freed_pages_are_reused_and_few_are_kept, MODERN) {
  CHECK(cu::use_gpu());
  for (size_t round = 0; round < 5; round++) CU(MemFreeHost(host_alloc(large - round)));
  CHECK_EQ(process_stats().misses, 1);
  std::vector<char *> blocks;
  for (const size_t size : {60, 60, 60, 70}) blocks.push_back(host_alloc(size * MiB));
  for (char *block : blocks) CU(MemFreeHost(block));
  CHECK_EQ(process_stats().held_bytes, 120 * MiB);
  CHECK(std::none_of(blocks.begin(), blocks.end(), driver_has_pinned));
}

TEST(reused_pages_have_nothing_of_the_last_owners_settings, MODERN) {
  CHECK(cu::use_gpu());
  char *block = host_alloc(large);
  CHECK(mprotect(block + MiB, MiB, PROT_READ) == 0 && madvise(block, large, MADV_DONTFORK) == 0);
  CU(MemFreeHost(block));
  CHECK(host_alloc(large) == block);
  fill(block, large, 1);
  passes_in_child([&] { CHECK(holds(block, large, 1)), std::_Exit(0); });
}

TEST(under_a_limit_freed_pages_go_back_and_a_copier_that_had_no_room_is_made_later, MODERN) {
  setenv("PINNED_LIMIT", "100M", 1);
  CHECK(cu::use_gpu());
  Lane lane(large);
  char *block = host_alloc(60 * MiB);
  upload_and_check(lane, 1);
  CU(MemFreeHost(block));
  CHECK_EQ(process_stats().held_bytes, 0);
  CHECK(eventually([&] { return upload_and_check(lane, 2), process_stats().held_bytes == staging; }));
}

TEST(a_thread_is_not_cancelled_inside_a_takeover, SIM) {
  static std::atomic<bool> is_taken = false;
  pthread_t thread;
  const auto body = [](void *) -> void * {
    CHECK(cu::use_gpu());
    pthread_cancel(pthread_self());
    char *block = host_alloc(large);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
    is_taken = is_taken_over(block);
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, nullptr);
    pthread_testcancel();
    return nullptr;
  };
  void *result = nullptr;
  CHECK(pthread_create(&thread, nullptr, body, nullptr) == 0 && pthread_join(thread, &result) == 0);
  CHECK(is_taken && result == PTHREAD_CANCELED);
}

TEST(a_context_ends_when_the_program_ends_it_and_takes_all_that_is_ours_with_it, MODERN) {
  setenv("PINNED_THREADS", "3", 1);
  CU(Init(0));
  for (const std::string end : {"destroy", "release", "reset"}) {
    in_case(end);
    cu::Handle context = nullptr;
    end == "destroy" ? CU(CtxCreate(&context, 0, 0)) : CHECK(cu::use_gpu());
    Lane lane(large);
    upload_and_check(lane, 1);
    CU(MemHostRegister(map_untouched(large), large, 0));
    CHECK(is_taken_over(host_alloc(large)));
    CU(MemFreeHost(host_alloc(large)));
    CHECK(eventually([] { return worker_masks().size() == 2; }));
    CHECK_EQ(primary_is_active(), end != "destroy");

    end == "destroy"   ? CU(CtxDestroy(context))
    : end == "release" ? CU(DevicePrimaryCtxRelease(0))
                       : CU(DevicePrimaryCtxReset(0));
    CHECK(!primary_is_active() && eventually([] { return worker_masks().empty(); }));
    CHECK_EQ(process_stats().held_bytes + process_stats().registered_bytes, 0);
  }
}

TEST(a_release_that_is_not_the_last_frees_nothing_and_does_not_wait, MODERN) {
  CHECK(cu::use_gpu() && cu::use_gpu());
  Lane lane(large);
  upload_and_check(lane, 1);
  char *block = host_alloc(large);
  lane.hold_up();
  CU(DevicePrimaryCtxRelease(0));
  CHECK(is_taken_over(block) && lane.is_busy());
  lane.finish();
}

TEST(the_copiers_threads_take_no_signal_of_the_programs, MODERN) {
  setenv("PINNED_THREADS", "3", 1);
  CHECK(cu::use_gpu());
  Lane lane(large);
  upload_and_check(lane, 1);
  CHECK(eventually([] { return worker_masks().size() == 2; }));
  for (const uint64_t mask : worker_masks()) CHECK(mask >> (SIGTERM - 1) & 1 && !(mask >> (SIGSEGV - 1) & 1));
  sigset_t own;
  pthread_sigmask(SIG_BLOCK, nullptr, &own);
  CHECK(!sigismember(&own, SIGTERM));
}

TEST(threads_pin_copy_and_free_at_once, MODERN) {
  CHECK(cu::use_gpu());
  std::vector<Lane> lanes;
  for (int index = 0; index < 6; index++) lanes.emplace_back(large);
  on_threads(lanes.size(), [&](int index) {
    CHECK(cu::use_gpu());
    for (uint64_t seed = 10 * index; seed < 10u * index + 5; seed++) {
      upload_and_check(lanes[index], seed);
      char *block = host_alloc(large);
      CU(MemcpyDtoHAsync(block, lanes[index].buffer, large, lanes[index]));
      CU(StreamSynchronize(lanes[index]));
      CHECK(is_taken_over(block) && holds(block, large, seed));
      CU(MemFreeHost(block));
    }
  });
}

TEST(each_gpu_gets_its_copier_at_its_first_large_copy, SIM) {
  setenv("SIM_DEVICES", "3", 1);
  for (int gpu = 0; gpu < 2; gpu++) {
    CHECK(cu::use_gpu(2 - gpu));
    Lane lane(large);
    lane.upload(filled(MiB, 1).data(), MiB);
    CHECK_EQ(process_stats().in_use_bytes, gpu * staging);
    upload_and_check(lane, 2);
    upload_and_check(lane, 3);
    CHECK_EQ(process_stats().in_use_bytes, (gpu + 1) * staging);
  }
  CHECK(!primary_is_active());
}

TEST(whichever_of_our_driver_calls_fails_the_copy_is_made_whole, SIM) {
  CHECK(cu::use_gpu());
  Lane lane(large);
  upload_and_check(lane, 0);
  // Every third call, so that the sweep stays short.
  for (uint64_t skip = 0, failed = 1; failed > 0; skip += 3) {
    in_case("call " + std::to_string(skip));
    std::vector<char> bytes = filled(large, skip + 1);
    sim::fail("cu", cu::unknown, 1, skip);
    lane.upload(bytes.data(), large);
    std::fill(bytes.begin(), bytes.end(), 0);
    CU(MemcpyDtoHAsync(bytes.data(), lane.buffer, large, lane));
    failed = sim::heal() > 0 && skip < 300;
    CHECK(holds(bytes.data(), large, skip + 1));
  }
}

TEST(after_a_fault_of_the_gpu_every_call_reports_it, SIM) {
  CHECK(cu::use_gpu());
  Lane lane(large);
  upload_and_check(lane, 1);
  void *block = host_alloc(large), *other = nullptr;
  sim::fault_gpu();
  constexpr int illegal_address = 700;
  CHECK_EQ(cu::MemcpyHtoD(lane.buffer, filled(large, 2).data(), large), illegal_address);
  CHECK_EQ(cu::MemHostAlloc(&other, large, 0), illegal_address);
  CHECK_EQ(cu::MemFreeHost(block), illegal_address);
  CU(DevicePrimaryCtxReset(0));
  check_nothing_is_held();
}

TEST(nothing_is_taken_over_where_it_could_not_be_exact, SIMS) {
  const char *old = machine_is("old") ? "SIM_NODES=1" : nullptr;
  for (const char *setting : {"SIM_HOST_PAGE_TABLES=1", "SIM_SAME_ADDRESS=0", "PINNED_PRELOAD=0", old}) {
    if (!setting) continue;
    in_case(setting);
    passes_in_child([=] {
      putenv(const_cast<char *>(setting));
      CHECK(cu::use_gpu() && !is_taken_over(host_alloc(large)));
      Lane lane(large);
      const std::vector<char> bytes = filled(large, 1);
      lane.upload(bytes.data(), large);
      CHECK(lane.received(large, 1));
      CHECK_EQ(process_stats().held_bytes, 0);
    });
  }
}

TEST(a_lookup_keeps_the_scope_of_its_caller, SIM) {
  // After this program comes the preload library. After that library would come the C library.
  Dl_info found;
  CHECK(dladdr(dlsym(RTLD_NEXT, "dlsym"), &found));
  CHECK(std::strstr(found.dli_fname, "libpinned_preload.so"));
  CHECK(!dlsym(RTLD_DEFAULT, "no_such_symbol"));
  CHECK(std::strstr(dlerror(), "no_such_symbol"));
}
