// pinned_free_sync where memory has run out, and with drivers whose frees do not wait.
#include "support/gpu.hpp"

namespace {

char *registered_block() {
  return allocate_with(MiB, [](auto &it) { it.backing = PINNED_BACKING_REGISTERED; });
}

void check_that_it_waits(Lane &lane, char *block) {
  lane.hold_up();
  lane.upload(block, MiB);
  const ResumeSoon resume(lane);
  on_threads(1, [&](int) { OK(pinned_free_sync(block)); });
  CHECK(resume.happened());
  CHECK_EQ(process_stats().quarantined_bytes, 0);
}

// Frees two blocks while another stream is captured. The first call tests its way of waiting, and the second trusts it.
void check_that_it_waits_and_spares_a_capture(const std::function<void()> &starve) {
  CHECK(cu::use_gpu());
  Lane lane, captured;
  char *blocks[] = {registered_block(), registered_block()};
  starve();
  CU(StreamBeginCapture(captured.stream, cu::global_mode));
  for (char *block : blocks) check_that_it_waits(lane, block);
  cu::Handle graph = nullptr;
  CU(StreamEndCapture(captured.stream, &graph));
  CHECK_EQ(process_stats().requested_bytes, 0);
}

} // namespace

TEST(the_first_free_sync_waits_and_spares_a_capture, CUDA) {
  check_that_it_waits_and_spares_a_capture([] {});
}

TEST(free_sync_frees_when_no_page_can_be_mapped, CUDA) {
  check_that_it_waits_and_spares_a_capture([] { os::on("mmap", [](long *) { return os::refuse(ENOMEM); }); });
}

TEST(free_sync_frees_when_the_driver_can_pin_no_more, SIMS) {
  check_that_it_waits_and_spares_a_capture([] { setenv("SIM_PIN_LIMIT", "0", 1); });
  CHECK_EQ(sim::count("device_bytes"), 2 * MiB);
}

TEST(free_sync_frees_whatever_code_registering_fails_with, SIMS) {
  check_that_it_waits_and_spares_a_capture([] { sim::fail("cuMemHostRegister", cu::unknown); });
}

TEST(free_sync_waits_where_unregistering_does_not, SIMS) {
  check_that_it_waits_and_spares_a_capture([] { setenv("SIM_UNREGISTER_WAITS", "0", 1); });
}

TEST(free_sync_waits_where_only_freeing_gpu_memory_does, SIMS) {
  setenv("SIM_UNREGISTER_WAITS", "0", 1);
  check_that_it_waits_and_spares_a_capture([] { setenv("SIM_FREE_HOST_WAITS", "0", 1); });
}

TEST(free_sync_synchronizes_where_no_free_waits, SIMS) {
  for (const char *name : {"SIM_UNREGISTER_WAITS", "SIM_FREE_HOST_WAITS", "SIM_FREE_WAITS"}) setenv(name, "0", 1);
  CHECK(cu::use_gpu());
  Lane lane;
  for (char *block : {registered_block(), registered_block()}) check_that_it_waits(lane, block);
}

TEST(free_sync_frees_when_the_gpu_is_full_too, SIMS) {
  CHECK(cu::use_gpu());
  Lane lane;
  char *block = registered_block();
  setenv("SIM_PIN_LIMIT", "0", 1);
  sim::fail("cuMemAlloc", cu::out_of_memory);
  check_that_it_waits(lane, block);
}

TEST(a_way_of_waiting_is_tested_once, SIMS) {
  OK(pinned_free_sync(allocate(1)));
  const uint64_t host_functions = sim::count("cuLaunchHostFunc");
  OK(pinned_free_sync(allocate(1)));
  CHECK(host_functions > 0 && sim::count("cuLaunchHostFunc") == host_functions);
  CHECK_EQ(sim::count("cuStreamCreate"), sim::count("cuStreamDestroy"));
}
