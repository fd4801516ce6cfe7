// What other threads get while one thread grows a pool.
#include "support/gpu.hpp"

namespace {

// Holds up the next growth that reaches it, until the test lets it go on.
class Gate {
public:
  void arm() { armed_ = true; }
  void pass() {
    if (!armed_.exchange(false)) return;
    reached_ = true;
    CHECK(eventually([&] { return open_.load(); }));
  }
  void await_arrival() const {
    CHECK(eventually([&] { return reached_.load(); }));
  }
  void open() { open_ = true; }

private:
  std::atomic<bool> armed_ = false, reached_ = false, open_ = false;
};

void configure_gated(pinned_pool_config_t &config, Gate &gate) {
  config.flags = PINNED_TRANSPORT, config.region_data = &gate;
  config.region_callback = [](uint32_t, const pinned_descriptor_t *, void *data) {
    return static_cast<Gate *>(data)->pass(), 0;
  };
}

// Runs `growth` on another thread, and `meanwhile` while that is held up at the gate.
void beside_growth(Gate &gate, const std::function<void()> &growth, const std::function<void()> &meanwhile) {
  gate.arm();
  std::thread grower(growth);
  gate.await_arrival();
  meanwhile();
  gate.open();
  grower.join();
}

} // namespace

TEST(the_free_range_that_a_growth_extends_still_serves_requests, NONE) {
  for (const bool reserving : {true, false}) {
    in_case(reserving ? "a reserve" : "an acquire");
    Gate gate;
    os::on("mlock", [&](long *) { return gate.pass(), std::nullopt; });
    const Pool pool([](auto &it) { it.initial_bytes = 2 * MiB; });
    char *large = nullptr, *small = nullptr;
    beside_growth(
        gate, [&] { reserving ? OK(pinned_pool_reserve(pool, 6 * MiB)) : void(large = pool.acquire(6 * MiB)); },
        [&] { small = pool.acquire(4 * KiB); });
    CHECK(reserving || small + 4 * KiB <= large || large + 6 * MiB <= small);
    pool.release(small), pool.release(large);
  }
}

TEST(small_requests_do_not_make_a_large_one_grow_for_ever, NONE) {
  const Pool pool([](auto &it) { it.keep_bytes = PINNED_KEEP_NONE; });
  char *first = pool.acquire(4 * KiB);
  // During each growth, another thread tries to take the free range that it extends.
  const std::thread::id grower = std::this_thread::get_id();
  std::vector<std::future<char *>> small;
  os::on("mlock", [&](long *) {
    if (std::this_thread::get_id() != grower) return std::nullopt;
    CHECK_LE(small.size(), 1);
    const size_t size = small.empty() ? 4 * KiB : 3 * MiB;
    small.push_back(std::async(std::launch::async, [&, size] { return pool.acquire(size); }));
    small.back().wait_for(300ms);
    return std::nullopt;
  });
  char *large = pool.acquire(8 * MiB - 4 * KiB);
  CHECK_EQ(small.size(), 2);
  for (std::future<char *> &block : small) pool.release(block.get());
  pool.release(large), pool.release(first);
}

TEST(cached_and_newly_released_blocks_serve_requests_during_a_growth, ANY) {
  Gate gate;
  const Pool pool([&](auto &it) { configure_gated(it, gate), it.initial_bytes = 2 * MiB; });
  char *cached = pool.acquire(MiB), *held = pool.acquire(MiB);
  pool.release(cached);
  const auto acquire_elsewhere = [&] { return std::async(std::launch::async, [&] { return pool.acquire(MiB); }); };
  beside_growth(
      gate, [&] { OK(pinned_pool_reserve(pool, 8 * MiB)); },
      [&] {
        CHECK(acquire_elsewhere().get() == cached);
        std::future<char *> waiting = acquire_elsewhere();
        CHECK(waiting.wait_for(20ms) == std::future_status::timeout);
        pool.release(held);
        CHECK(waiting.get() == held);
      });
  pool.release(cached), pool.release(held);
}

TEST(a_request_keeps_its_deadline_beside_a_growth, ANY) {
  for (const size_t max_bytes : {size_t{0}, 2 * MiB}) {
    Gate gate;
    const Pool pool([&](auto &it) { configure_gated(it, gate), it.max_bytes = max_bytes; });
    void *block = nullptr;
    beside_growth(
        gate, [&] { pool.release(pool.acquire(2 * MiB)); },
        [&] { REFUSED(acquire_within(pool, 4 * KiB, 10000, &block), TIMEOUT, "another thread"); });
    OK(acquire_within(pool, 4 * KiB, 10000, &block));
    pool.release(block);
  }
}

TEST(a_deadline_beside_a_growth_is_no_limit_that_gives_pageable_memory, NONE) {
  Gate gate;
  os::on("mlock", [&](long *) { return gate.pass(), std::nullopt; });
  const Pool pool([](auto &it) { it.flags = PINNED_PAGEABLE_AT_LIMIT; });
  void *block = nullptr;
  beside_growth(
      gate, [&] { OK(pinned_pool_reserve(pool, MiB)); },
      [&] { REFUSED(acquire_within(pool, 4 * KiB, 1000, &block), TIMEOUT, "another thread"); });
}

TEST(a_callback_does_not_queue_behind_the_request_that_it_holds_up, ANY) {
  static pinned_pool_t *own;
  static std::atomic<int> refused;
  const Pool pool([](auto &it) {
    it.flags = PINNED_TRANSPORT, it.max_bytes = 8 * MiB;
    it.region_callback = [](uint32_t event, const pinned_descriptor_t *, void *) {
      if (!own || event != PINNED_REGION_ADDED) return 0;
      void *block = nullptr;
      REFUSED(acquire_within(own, 4 * KiB, PINNED_WAIT_FOREVER, &block), INVALID_ARGUMENT, "its own callback");
      return refused++, 0;
    };
  });
  char *held = pool.acquire(4 * MiB);
  pool.release(pool.acquire(2 * MiB));
  void *block = nullptr;
  std::future<pinned_status_t> waiting = start_waiting(pool, 4 * MiB, &block);
  own = pool;
  pool.trim();
  OK(waiting.get());
  CHECK_EQ(refused, 1);
  pool.release(block), pool.release(held);
}

TEST(callbacks_that_wait_for_each_others_growth_get_an_error_and_no_deadlock, ANY) {
  static constexpr int most = 3;
  static struct {
    pinned_pool_t *pools[most];
    int count;
    bool reserving;
    std::atomic<int> entered, refused;
  } ring;
  static const auto grow = [](size_t index) {
    void *block = nullptr;
    pinned_pool_t *pool = ring.pools[index % ring.count];
    const pinned_status_t status =
        ring.reserving ? pinned_pool_reserve(pool, 4 * KiB) : pinned_pool_acquire(pool, 4 * KiB, &block);
    if (status != PINNED_OK) REFUSED(status, INVALID_ARGUMENT, "deadlock");
    ring.refused += status != PINNED_OK;
    OK(pinned_free(block));
  };
  for (const int count : {2, most}) {
    for (const bool reserving : {false, true}) {
      ring.count = count, ring.reserving = reserving, ring.entered = 0, ring.refused = 0;
      for (int i = 0; i < count; i++) {
        pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
        config.flags = PINNED_TRANSPORT, config.region_data = &ring.pools[i];
        config.region_callback = [](uint32_t, const pinned_descriptor_t *, void *own) {
          if (ring.entered++ >= ring.count) return 0;
          CHECK(eventually([] { return ring.entered >= ring.count; }));
          return grow(static_cast<pinned_pool_t **>(own) - ring.pools + 1), 0;
        };
        OK(pinned_pool_create(&config, &ring.pools[i]));
      }
      on_threads(count, grow);
      CHECK_EQ(ring.refused, 1);
      for (int i = 0; i < count; i++) OK(pinned_pool_destroy(ring.pools[i]));
    }
  }
}

TEST(a_callback_may_wait_for_another_pools_growth, ANY) {
  Gate gate;
  const Pool other([&](auto &it) { configure_gated(it, gate); });
  const Pool pool([&](auto &it) {
    it.flags = PINNED_TRANSPORT, it.region_data = const_cast<Pool *>(&other);
    it.region_callback = [](uint32_t, const pinned_descriptor_t *, void *data) {
      const Pool &from = *static_cast<const Pool *>(data);
      return from.release(from.acquire(1)), 0;
    };
  });
  std::future<char *> block;
  beside_growth(
      gate, [&] { OK(pinned_pool_reserve(other, MiB)); },
      [&] {
        block = std::async(std::launch::async, [&] { return pool.acquire(1); });
        CHECK(block.wait_for(20ms) == std::future_status::timeout);
      });
  pool.release(block.get());
}

TEST(a_small_device_map_pool_grows_when_the_variable_asks_for_mapped_memory, MODERN) {
  setenv("PINNED_BACKING", "mapped", 1);
  for (const size_t max_bytes : {3 * MiB, 8 * MiB}) {
    const Pool pool([&](auto &it) { it.flags = PINNED_DEVICE_MAP, it.max_bytes = max_bytes; });
    char *block = pool.acquire(max_bytes);
    round_trip(block, max_bytes);
    pool.release(block);
  }
}
