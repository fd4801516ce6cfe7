// A reserve commits its memory in steps.
#include "support/gpu.hpp"

namespace {

// It is more than one step.
constexpr size_t total = 200 * MiB;

void use_slots(pinned_pool_config_t &config) { config.block_size = 5 * MiB; }

int growths;

void count_growths() {
  growths = 0;
  OK(pinned_set_log_callback([](uint32_t, const char *line, void *) { growths += !!std::strstr(line, "grew"); },
                             nullptr));
}

} // namespace

TEST(the_first_step_of_a_reserve_serves_while_the_next_is_held_up, NONE) {
  for (const bool slots : {true, false}) {
    in_case(slots ? "slots" : "mixed sizes");
    const Pool pool([&](auto &it) {
      // Its own mapping makes each step of slots a region, as it is with a GPU.
      if (slots) use_slots(it), it.huge_pages = PINNED_HUGE_PAGES_OFF;
      it.keep_bytes = PINNED_KEEP_NONE;
    });
    char *block = nullptr;
    os::on("mlock", [&](long *) {
      if (!block && pool.stats().held_bytes > 0)
        std::thread([&] { OK(acquire_within(pool, 5 * MiB, 1000, reinterpret_cast<void **>(&block))); }).join();
      return 0;
    });
    OK(pinned_pool_reserve(pool, total));
    os::on("mlock", [](long *) { return 0; });
    CHECK(block);
    pool.release(block);
    CHECK(pool.stats().held_bytes == total && pool.stats().misses == 0);
  }
}

TEST(the_steps_of_a_reserve_add_up_to_every_slot, CUDA) {
  for (const size_t slot : {5 * MiB, size_t{3840}}) {
    const size_t count = total / slot / 16 * 16;
    const Pool pool([&](auto &it) { it.block_size = slot, it.max_bytes = count * slot; });
    count_growths();
    OK(pinned_pool_reserve(pool, count * slot));
    CHECK_EQ(pool.stats().free_blocks, count);
    CHECK_EQ(growths, 2);
  }
}

TEST(a_reserve_of_mixed_sizes_holds_one_block_of_its_size, MODERN) {
  for (const uint32_t flags : {0, PINNED_DEVICE_MAP}) {
    const Pool pool([&](auto &it) { it.flags = flags; });
    // This leaves addresses that could hold the last step, but not all.
    pool.release(pool.acquire(3 * MiB)), pool.trim();
    OK(pinned_pool_reserve(pool, total));
    CHECK_EQ(pool.stats().largest_free_bytes, total);
  }
}

TEST(initial_slots_and_a_transports_reserve_are_one_region, CUDA) {
  count_growths();
  const Pool initial([](auto &it) { use_slots(it), it.initial_bytes = total; });
  const Pool transport([](auto &it) { use_slots(it), it.flags = PINNED_TRANSPORT; });
  OK(pinned_pool_reserve(transport, total));
  CHECK_EQ(growths, 2);
}

TEST(a_reserve_that_fails_in_a_later_step_gives_back_the_earlier_ones, SIM) {
  const Pool slots(use_slots), mixed([](auto &it) { it.backing = PINNED_BACKING_MAPPED; });
  sim::fail("cuMemHostRegister", cu::unknown, sim::for_good, 3);
  REFUSED(pinned_pool_reserve(slots, total), CUDA, "cannot reserve");
  sim::fail("cuMemCreate", cu::unknown, sim::for_good, 9);
  REFUSED(pinned_pool_reserve(mixed, total), CUDA, "cannot reserve");
  sim::heal();
  for (const Pool *pool : {&slots, &mixed}) CHECK(pool->stats().peak_held_bytes > 0 && pool->stats().held_bytes == 0);
}

TEST(a_reserve_beyond_the_limit_pins_nothing, ANY) {
  OK(pinned_set_limit(total - 10 * MiB));
  const Pool pool(use_slots);
  REFUSED(pinned_pool_reserve(pool, total), OUT_OF_MEMORY, "cannot reserve 200 MiB");
  CHECK_EQ(pool.stats().peak_held_bytes, 0);
}

TEST(a_close_ends_a_reserve_and_trims_do_not_prolong_one, NONE) {
  for (const bool closing : {true, false}) {
    const Pool pool;
    size_t locked = 0;
    os::on("mlock", [&](long *arguments) {
      CHECK_LE(locked += arguments[1], 2 * total);
      return closing ? OK(pinned_pool_close(pool)) : void(pool.trim()), 0;
    });
    CHECK_EQ(pinned_pool_reserve(pool, total), closing ? PINNED_ERR_CANCELLED : PINNED_OK);
    CHECK(closing ? locked < total : locked == total);
    os::on("mlock", [](long *) { return 0; });
  }
}

TEST(a_reserve_that_runs_out_of_memory_once_still_holds_all_of_it, SIM) {
  const Pool pool([](auto &it) { it.backing = PINNED_BACKING_MAPPED; });
  sim::fail("cuMemCreate", cu::out_of_memory, 1, 9);
  OK(pinned_pool_reserve(pool, total));
  CHECK(sim::heal() == 1 && pool.stats().held_bytes == total);
}

TEST(a_failed_reserve_leaves_what_others_have_reserved, SIM) {
  const Pool pool([](auto &it) { it.block_size = MiB; });
  OK(pinned_pool_reserve(pool, 30 * MiB));
  char *first = pool.acquire(MiB);
  pool.release(first);
  sim::fail("cuMemHostRegister", cu::unknown, sim::for_good, 2);
  REFUSED(pinned_pool_reserve(pool, total), CUDA, "in the step after 128 MiB");
  sim::heal();
  CHECK(pool.stats().held_bytes == 30 * MiB && driver_has_pinned(first));
}

TEST(a_failed_reserve_keeps_a_step_that_another_reserve_has_counted_on, SIM) {
  const Pool pool([](auto &it) { it.block_size = MiB; });
  const std::thread::id reserver = std::this_thread::get_id();
  bool other_has_returned = false;
  os::on("madvise", [&](long *) {
    if (std::this_thread::get_id() == reserver && !other_has_returned && pool.stats().held_bytes > 0) {
      std::thread([&] { OK(pinned_pool_reserve(pool, 64 * MiB)); }).join();
      other_has_returned = true, sim::fail("cuMemHostRegister", cu::unknown);
    }
    return std::nullopt;
  });
  REFUSED(pinned_pool_reserve(pool, total), CUDA, "cannot reserve");
  CHECK(other_has_returned && pool.stats().held_bytes == 128 * MiB);
}
