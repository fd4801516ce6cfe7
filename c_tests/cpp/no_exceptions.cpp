// Built with -fno-exceptions and -fno-rtti, and linked with mixed.cpp, which has both.
#include "expect.hpp"
#include "shared_calls.hpp"

#include <csignal>
#include <sys/resource.h>
#include <sys/wait.h>

#if defined(__cpp_exceptions) || defined(__cpp_rtti)
#error "This file is about a build without exceptions and RTTI"
#endif

TEST(without_exceptions_a_failure_is_handled_and_the_next_call_works, ANY) {
  pinned::error outcome;
  const pinned::pool pool(limited_to(2 * MiB), &outcome);
  pinned::buffer<char> first(pool, 2 * MiB, {}, &outcome);
  CHECK(!outcome && first.size() == 2 * MiB);
  CHECK(pinned::buffer<char>(pool, 1, {}, &outcome).empty());
  HOLDS(outcome, EXHAUSTED, "max_bytes");
  CHECK(!pinned::allocator<int>(pool).allocate(1, &outcome) && outcome);
  first.free();
  const pinned::slice whole(pinned::buffer<char>(pool, 10, {}, &outcome));
  CHECK(!outcome && !*outcome.what() && whole.size() == 10);
  CHECK(whole.subslice(5, 6, &outcome).empty());
  HOLDS(outcome, INVALID_ARGUMENT, "pass the end");
  CHECK(whole.subslice(5, 5, &outcome).size() == 5 && !outcome);
}

TEST(without_exceptions_every_call_that_can_fail_reports_it, CUDA) {
  pinned::pool pool;
  pinned::copier copier;
  pinned::buffer<int> host(1);
  pinned::device_buffer<int> device(0, 1);
  const pinned::slice shared(pinned::buffer<int>(1));
  const pinned::registration range(map_untouched(MiB), MiB);
  const pinned_copy_t batch[] = {{device.data(), host.data(), 4}};
  const pinned_file_copy_t files[] = {{host.data(), 4, 0, 0, 0}};
  // After a fork every call but a release fails.
  passes_in_child([&] {
    pinned::error outcome;
#define FORKED(...) outcome.clear(), (void)(__VA_ARGS__), HOLDS(outcome, FORKED, "fork")
    FORKED(CHECK(!pinned::pool({}, &outcome).get()));
    FORKED(CHECK(!pinned::copier({}, &outcome).get()));
    FORKED(CHECK(pinned::buffer<int>(1, {}, &outcome).empty()));
    FORKED(CHECK(pinned::buffer<int>(pool, 1, {}, &outcome).empty()));
    FORKED(CHECK(pinned::device_buffer<int>(0, 1, &outcome).empty()));
    FORKED(CHECK(pinned::registration(&outcome, 1, {}, &outcome).empty()));
    FORKED(CHECK(pinned::buffer<int>::adopt(host.data(), 1, &outcome).empty()));
    FORKED(CHECK(pinned::device_buffer<int>::adopt(device.data(), 1, &outcome).empty()));
    FORKED(CHECK(pinned::registration::adopt(range.data(), &outcome).empty()));
    FORKED(CHECK(!host.wait(0us, &outcome)));
    FORKED(CHECK(!shared.wait(0us, &outcome)));
    FORKED(CHECK(!range.wait(0us, &outcome)));
    FORKED(host.record_use(nullptr, &outcome));
    FORKED(shared.record_use(nullptr, &outcome));
    FORKED(range.record_use(nullptr, &outcome));
    FORKED(device.record_use(nullptr, &outcome));
    FORKED(pool.reserve(1, &outcome));
    FORKED(pool.trim(0, &outcome));
    FORKED(pool.invalidate(&outcome));
    FORKED(pool.stats(&outcome));
    FORKED(pool.reset_peaks(&outcome));
    FORKED(copier.write(device, 0, host, nullptr, &outcome));
    FORKED(copier.read(host, device, 0, nullptr, &outcome));
    FORKED(copier.upload_file(device.data(), 0, 0, 1, nullptr, &outcome));
    FORKED(copier.copy_batch(batch, nullptr, &outcome));
    FORKED(copier.copy_2d(device.data(), 4, host.data(), 4, 4, 1, nullptr, &outcome));
    FORKED(copier.read_files(files, {}, nullptr, &outcome));
    FORKED(copier.write_files(files, {}, nullptr, [](uint64_t, uint64_t) {}, &outcome));
    FORKED(copier.stats(&outcome));
    FORKED(pinned::query(host.data(), &outcome));
    FORKED(pinned::stats(&outcome));
    FORKED(pinned::trim(0, &outcome));
  });
}

TEST(without_exceptions_an_unhandled_failure_aborts_with_its_message, ANY) {
  const rlimit no_core_files{};
  CHECK(setrlimit(RLIMIT_CORE, &no_core_files) == 0);
  for (auto call : calls_that_ask_too_much) {
    const Ending ending = in_child(call);
    CHECK(WIFSIGNALED(ending.status) && WTERMSIG(ending.status) == SIGABRT);
    CHECK_EQ(ending.output.find("PINNED_ERR_TOO_LARGE: "), 0);
    CHECK(ending.output.find("1125899906842624 bytes") != std::string::npos);
  }
}
