// PINNED_CHECK=1.
#include "support/gpu.hpp"

static std::string findings(const std::function<void()> &program) {
  const Ending ending = in_child([&] {
    setenv("PINNED_CHECK", "1", 1);
    program();
  });
  in_case("the output: " + ending.output);
  CHECK_EQ(ending.status, 0);
  return ending.output;
}

static void check_one_finding(const std::string &words, const std::function<void()> &program) {
  const std::string output = findings(program);
  CHECK(output.find(words) != std::string::npos && std::count(output.begin(), output.end(), '\n') == 1);
}

TEST(a_correct_program_has_no_findings_and_keeps_its_limits, ANY) {
  CHECK(findings([] {
          static void *late = nullptr;
          std::atexit([] { OK(pinned_free(late)); });
          late = allocate(100);
          Pool exact([](auto &config) { config.max_bytes = 4 * MiB; });
          Pool slots([](auto &config) { config.block_size = 4 * KiB, config.initial_blocks = config.max_blocks = 4; });
          for (int round = 0; round < 5; round++) {
            std::vector<char *> blocks;
            for (int i = 0; i < 4; i++) {
              fill(blocks.emplace_back(exact.acquire(MiB)), MiB, i);
              fill(blocks.emplace_back(slots.acquire(1)), 4 * KiB, i);
            }
            for (char *block : blocks) OK(pinned_free(block));
            CHECK(exact.stats().cached_bytes == 4 * MiB && slots.stats().free_blocks == 4);
          }
          for (int i = 0; i < 3000; i++) OK(pinned_free(allocate(1 + i * 37 % 70000, PINNED_ZERO)));
        }).empty());
}

TEST(an_overrun_is_reported_at_the_release, ANY) {
  for (size_t size : {size_t{1}, size_t{256}, 4 * KiB, 2 * MiB})
    check_one_finding("overrun at byte " + std::to_string(size) + " of", [&] {
      char *block = allocate(size);
      block[size] = 0;
      OK(pinned_free(block));
    });
}

TEST(an_overrun_by_the_gpu_is_reported_once_the_copy_has_run, CUDA) {
  check_one_finding("overrun at byte 1000 of", [] {
    CHECK(cu::use_gpu());
    Lane lane;
    std::vector<char> zeros(1001);
    lane.upload(zeros.data(), 1001);
    char *block = allocate(1000);
    lane.hold_up();
    CU(MemcpyDtoHAsync(block, lane.buffer, 1001, lane));
    OK(pinned_free_after(block, lane));
    lane.finish();
    process_stats();
  });
}

TEST(a_pending_block_is_not_poisoned_under_its_copy, CUDA) {
  CHECK(findings([] {
          CHECK(cu::use_gpu());
          Lane lane;
          char *block = allocate(MiB);
          fill(block, MiB, 1);
          lane.hold_up();
          lane.upload(block, MiB);
          OK(pinned_free_after(block, lane));
          process_stats();
          lane.finish();
          CHECK(lane.received(MiB, 1));
        }).empty());
}

TEST(a_freed_block_is_poisoned_held_back_and_watched, ANY) {
  const std::function<void()> later[] = {[] { OK(pinned_trim(0, nullptr)); },
                                         [] {
                                           for (int i = 0; i < 2000; i++) OK(pinned_free(allocate(100)));
                                         },
                                         [] {}};
  for (const auto &what_follows : later)
    check_one_finding("write after free at byte 42 of the 100-byte block", [&] {
      char *block = allocate(100, PINNED_ZERO);
      OK(pinned_free(block));
      CHECK_EQ(std::count(block, block + 100, char(0xDD)), 100);
      process_stats();
      char *next = allocate(100);
      CHECK(next != block);
      OK(pinned_free(next));
      block[42] = 1;
      what_follows();
    });
}

TEST(leaks_are_reported_at_exit, ANY) {
  check_one_finding("leak at exit: 2 blocks of pool \"leaky\", 3 KiB", [] {
    Pool pool([](auto &config) { config.name = "leaky"; });
    pool.acquire(KiB), pool.acquire(2 * KiB);
    pool.release(pool.acquire(KiB));
  });
  check_one_finding("leak at exit: 100 B is still registered", [] { OK(pinned_register(new char[100], 100, 0)); });
}

TEST(findings_reach_the_log_callback_too, ANY) {
  check_one_finding("overrun", [] {
    static bool seen = false;
    OK(pinned_set_log_callback([](uint32_t, const char *line, void *) { seen |= bool(std::strstr(line, "overrun")); },
                               nullptr));
    char *block = allocate(10);
    block[10] = 0;
    OK(pinned_free(block));
    CHECK(seen);
  });
}
