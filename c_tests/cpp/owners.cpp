// pinned::pool, pinned::registration, pinned::copier and pinned::device_buffer, and what they throw.
#include "expect.hpp"

#include <array>
#include <filesystem>
#include <fstream>
#include <unistd.h>

template <class Exception> static bool is_caught_as(const std::function<void()> &call) {
  try {
    call();
  } catch (const Exception &caught) {
    return caught.what() == std::string(pinned_last_error());
  } catch (...) {
  }
  return false;
}

TEST(a_lack_of_memory_is_a_bad_alloc_and_any_other_failure_a_runtime_error, ANY) {
  const pinned::pool full(limited_to(2 * MiB)), closed;
  const pinned::buffer<char> all(full, 2 * MiB);
  closed.close();
  pinned::check(pinned_set_limit(4 * MiB));
  const std::pair<pinned_status_t, std::function<void()>> cases[] = {
      {PINNED_ERR_OUT_OF_MEMORY, [] { pinned::buffer<char>(8 * MiB); }},
      {PINNED_ERR_EXHAUSTED, [&] { pinned::buffer<char>(full, 1); }},
      {PINNED_ERR_TOO_LARGE, [&] { pinned::buffer<char>(full, 3 * MiB); }},
      {PINNED_ERR_CANCELLED, [&] { pinned::buffer<char>(closed, 1); }},
      {PINNED_ERR_INNER_POINTER, [&] { pinned::check(pinned_free(const_cast<char *>(&all[1]))); }}};
  for (const auto &[status, call] : cases) {
    in_case(pinned_status_name(status));
    const bool lacks_memory = status != PINNED_ERR_CANCELLED && status != PINNED_ERR_INNER_POINTER;
    CHECK(is_caught_as<std::exception>(call) && is_caught_as<pinned::error>(call));
    CHECK_EQ(is_caught_as<std::bad_alloc>(call), lacks_memory);
    CHECK_EQ(is_caught_as<pinned::out_of_memory>(call), lacks_memory);
    CHECK_EQ(is_caught_as<std::runtime_error>(call), !lacks_memory);
    try {
      call();
    } catch (const pinned::error &caught) {
      REFUSED(pinned_stats(nullptr), INVALID_ARGUMENT, "NULL");
      CHECK(caught.status() == status && caught.what() != std::string(pinned_last_error()));
    }
  }
}

TEST(a_pool_reserves_counts_trims_and_invalidates, ANY) {
  pinned::pool pool;
  pool.reserve(4 * MiB);
  pinned::buffer<char>(pool, MiB).free();
  CHECK(pool.stats().held_bytes >= 4 * MiB && pool.stats().peak_in_use_bytes == MiB);
  pool.reset_peaks();
  CHECK_EQ(pool.stats().peak_in_use_bytes, 0);
  const size_t held = pool.stats().held_bytes;
  CHECK(pool.trim(held) == 0 && pool.trim() == held);
  pool.reserve(MiB), pool.invalidate();
  check_nothing_is_held();
  pool.reserve(MiB), pool = pinned::pool();
  check_nothing_is_held();
}

TEST(a_dump_names_the_pools_or_tells_why_it_was_not_written, ANY) {
  pinned_pool_config_t config{};
  config.name = "dumped";
  const pinned::pool pool(config);
  std::string path = std::filesystem::temp_directory_path() / "pinned-XXXXXX";
  CHECK(close(mkstemp(path.data())) == 0);
  const std::string below_a_file = path + "/dump.json";
  THROWS(IO, "dump.json", pinned::dump(below_a_file.c_str()));
  pinned::error error;
  pinned::dump(nullptr, &error);
  HOLDS(error, INVALID_ARGUMENT, "NULL");

  pinned::dump(path.c_str(), &error);
  std::string json;
  std::getline(std::ifstream(path), json, '\0');
  std::filesystem::remove(path);
  CHECK(!error && json.find("\"dumped\"") != std::string::npos);
}

TEST(a_pool_and_a_copier_pass_their_handles_to_c_and_back, CUDA) {
  pinned_pool_t *raw_pool = pinned::pool(limited_to(2 * MiB)).detach();
  CHECK_EQ(pinned::buffer<char>(pinned::pool_ref(raw_pool), 5).size(), 5);
  CHECK_EQ(pinned::pool::adopt(raw_pool).stats().limit_bytes, 2 * MiB);
  pinned_copier_config_t config{};
  config.staging_bytes = 2 * MiB, config.threads = 1;
  pinned_copier_t *raw_copier = pinned::copier(config).detach();
  CHECK_EQ(pinned::copier::adopt(raw_copier).stats().staging_bytes, 2 * MiB);
  pinned::trim();
  check_nothing_is_held();
}

TEST(a_registration_pins_memory_for_its_scope, ANY) {
  char *memory = map_untouched(MiB);
  {
    pinned::registration first(memory, MiB);
    const pinned::registration second(std::move(first));
    CHECK(first.empty() && first.size_bytes() == 0 && second.data() == memory && second.size_bytes() == MiB);
    THROWS(ALREADY_PINNED, "", pinned::registration(memory, MiB));
    CHECK(pinned::registration(memory, 0).empty());
    CHECK_EQ(driver_has_pinned(memory), has_cuda());
    CHECK_EQ(pinned::stats().registered_bytes, MiB);
  }
  check_nothing_is_held();
  CHECK(pinned::registration(memory, MiB).detach() == memory);
  THROWS(INNER_POINTER, "adopt its start", pinned::registration::adopt(memory + 1));
  CHECK_EQ(pinned::registration::adopt(memory).size_bytes(), MiB);
  check_nothing_is_held();
}

TEST(a_registrations_destructor_waits_for_its_uses, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane(2 * MiB);
  char *memory = map_untouched(2 * MiB);
  std::optional<pinned::registration> range(std::in_place, memory, 2 * MiB);
  lane.hold_up();
  send(lane, memory);
  range->record_use(lane);
  CHECK(!range->wait(0us));
  const ResumeSoon resume(lane);
  range.reset();
  fill(memory, 2 * MiB, 2);
  CHECK(resume.happened() && lane.received(2 * MiB, 1));
}

TEST(a_range_that_cannot_be_unregistered_stays_owned_and_counted, SIMS) {
  char *memory = map_untouched(2 * MiB);
  pinned::registration retried(memory, MiB), dropped(memory + MiB, MiB);
  sim::fail("cuMemHostUnregister", cu::unknown);
  THROWS(CUDA, "stays registered", retried.unregister());
  dropped = {};
  sim::heal();
  CHECK_EQ(retried.size_bytes(), MiB);
  retried.unregister();
  CHECK(retried.empty());
  CHECK_EQ(pinned::stats().registered_bytes, MiB);
}

TEST(a_copier_moves_memory_a_file_and_a_batch, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  const pinned::copier copier;
  const Bytes sent = pattern_of(3 * MiB, 1);
  Bytes seen(sent.size());
  pinned::device_buffer<char> device(0, sent.size());
  FILE *file = std::tmpfile();
  CHECK(std::fwrite(sent.data(), 1, sent.size(), file) == sent.size() && std::fflush(file) == 0);

  copier.upload(device.data(), sent.data(), MiB, lane);
  copier.upload_file(device.data() + MiB, fileno(file), MiB, MiB, lane);
  const std::array<pinned_copy_t, 2> batch = {
      {{device.data() + 2 * MiB + 7, &sent[2 * MiB + 7], MiB - 7}, {device.data() + 2 * MiB, &sent[2 * MiB], 7}}};
  copier.copy_batch(batch, lane);
  copier.download(seen.data(), device.data(), seen.size(), lane);
  CHECK(seen == sent);
  THROWS(IO, "", copier.upload_file(device.data(), fileno(file), 3 * MiB, 1, lane));
}

TEST(typed_copies_count_in_elements_and_stay_inside_the_device_buffer, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  const pinned::copier copier;
  pinned::device_buffer<double> device(0, 4), none(0, 0);
  const double pair[] = {8, 9};
  copier.write(device, 0, std::vector<double>{1, 2, 3, 4}, lane);
  copier.write(device, 2, pair, lane);
  const pinned::slice seen(pinned::buffer<double>(3));
  copier.read(seen.subslice(0, 3), device, 1, lane);
  CHECK(seen.wait() && seen[0] == 2 && seen[1] == 8 && seen[2] == 9);

  THROWS(INVALID_ARGUMENT, "2 elements from offset 3 pass the end", copier.write(device, 3, pair, lane));
  THROWS(INVALID_ARGUMENT, "pass the end", copier.read(seen, device, SIZE_MAX / 8 + 1, lane));
  copier.write(device, 4, std::vector<double>(), lane), copier.write(none, 0, std::vector<double>(), lane);

  double *raw = device.detach();
  THROWS(INVALID_ARGUMENT, "do not fit", pinned::device_buffer<double>::adopt(raw, 5));
  THROWS(INNER_POINTER, "adopt its start", pinned::device_buffer<double>::adopt(raw + 1, 1));
  device = pinned::device_buffer<double>::adopt(raw, 1);
  THROWS(INVALID_ARGUMENT, "a device buffer of 1", copier.write(device, 0, pair, lane));
}

TEST(a_device_buffer_is_not_reused_under_its_stream, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  pinned::device_buffer<char> recorded(0, MiB), freed_after(0, MiB), idle(0, MiB);
  const char *idle_address = idle.data();
  lane.hold_up();
  recorded.record_use(lane), recorded = {};
  freed_after.free_after(lane), idle.free();
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  OK(pinned_device_stats(0, &stats));
  CHECK(stats.pending_bytes == 2 * stats.cached_bytes && stats.in_use_bytes == 0);
  CHECK(pinned::device_buffer<char>(0, MiB).data() == idle_address);
  lane.finish();
}

TEST(a_copier_and_a_device_buffer_need_a_gpu, NONE) {
  THROWS(NO_DRIVER, "", pinned::copier());
  THROWS(NO_DRIVER, "", pinned::device_buffer<int>(0, 1));
}
