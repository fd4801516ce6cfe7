// Pools that feed a transport.
#include "support/gpu.hpp"

#include <map>

namespace {

// Keeps the regions that a pool has announced, as a transport would.
struct Transport {
  static int32_t tell(uint32_t event, const pinned_descriptor_t *region, void *data) {
    Transport &self = *static_cast<Transport *>(data);
    CHECK(region->memory_type == PINNED_MEMORY_DRAM && region->device_id == 0);
    CHECK_EQ(driver_has_pinned(reinterpret_cast<void *>(region->address)), has_cuda());
    if (self.also) self.also();
    if (event == PINNED_REGION_ADDED)
      return self.refuse || (CHECK(self.regions.emplace(region->address, region->length).second), false);
    CHECK(event == PINNED_REGION_REMOVED && self.regions[region->address] == region->length);
    return self.regions.erase(region->address), 0;
  }
  void attach(pinned_pool_config_t &config) {
    config.flags |= PINNED_TRANSPORT, config.region_callback = tell, config.region_data = this;
  }
  bool knows(const void *pointer) const {
    pinned_descriptor_t it;
    OK(pinned_describe(pointer, &it));
    auto region = regions.upper_bound(it.address);
    return region-- != regions.begin() && it.address + it.length <= region->first + region->second;
  }
  void check_list(const Pool &pool) const {
    std::vector<pinned_descriptor_t> listed(regions.size() + 1);
    size_t count = 0, place = 0;
    OK(pinned_pool_regions(pool, listed.data(), listed.size(), &count));
    CHECK_EQ(count, regions.size());
    for (auto [address, length] : regions) CHECK(listed[place].address == address && listed[place++].length == length);
  }

  std::map<size_t, size_t> regions;
  bool refuse = false;
  std::function<void()> also;
};

} // namespace

TEST(a_transport_knows_every_region_before_its_blocks_and_until_a_trim, ANY) {
  for (size_t slot : {size_t{0}, 300 * KiB}) {
    Transport transport;
    {
      Pool pool([&](auto &it) { transport.attach(it), it.block_size = slot, it.initial_bytes = 3 * MiB; });
      CHECK_EQ(transport.regions.size(), 1);
      std::mt19937 random(2);
      std::vector<char *> live;
      for (int i = 0; i < 300; i++) {
        live.push_back(pool.acquire(1 + random() % (i % 50 ? 300 * KiB : 5 * MiB)));
        CHECK(transport.knows(live.back()));
      }
      transport.check_list(pool);
      const auto all = transport.regions;
      CHECK(all.size() > 2 && all.size() < 25);
      for (size_t i = 1; i < live.size(); i++) pool.release(live[i]);
      OK(pinned_set_limit(process_stats().held_bytes));
      void *none = nullptr;
      REFUSED(pinned_alloc(MiB, 0, &none), OUT_OF_MEMORY, "pinned_trim would free");
      OK(pinned_set_limit(0));
      CHECK(transport.regions == all);
      pool.trim();
      transport.check_list(pool);
      CHECK(transport.regions.size() == 1 && transport.knows(live[0]));
      pool.release(live[0]);
    }
    CHECK(transport.regions.empty());
  }
}

TEST(a_transport_can_refuse_a_region_but_cannot_deadlock_its_pool, ANY) {
  Transport transport;
  Pool pool([&](auto &it) { transport.attach(it); });
  void *memory = nullptr;
  transport.refuse = true;
  REFUSED(pinned_pool_acquire(pool, 1, &memory), CANCELLED, "region callback refused");
  check_nothing_is_held();
  transport.refuse = false;
  transport.also = [&] {
    pool.stats(), REFUSED(pinned_pool_acquire(pool, 1, &memory), INVALID_ARGUMENT, "its own callback");
  };
  pool.release(pool.acquire(1));
  transport.also = nullptr;
  REFUSED(try_create([&](auto &it) { transport.attach(it), it.keep_bytes = MiB; }), INVALID_ARGUMENT, "keep_bytes");
  REFUSED(try_create([&](auto &it) { transport.attach(it), it.flags = 0; }), INVALID_ARGUMENT, "add PINNED_TRANSPORT");
  size_t count = 0;
  REFUSED(pinned_pool_regions(pool, nullptr, 1, &count), INVALID_ARGUMENT, "NULL");
  REFUSED(pinned_pool_regions(pool, nullptr, 0, nullptr), INVALID_ARGUMENT, "NULL");
}

TEST(a_region_that_a_transport_has_let_go_is_never_handed_out_again, SIMS) {
  Transport transport;
  Pool pool([&](auto &it) { transport.attach(it), it.initial_bytes = MiB; });
  sim::fail("cuMemHostUnregister", cu::unknown);
  REFUSED(pinned_pool_trim(pool, 0, nullptr), CUDA, "could not give back");
  sim::heal();
  CHECK(transport.regions.empty());
  char *next = pool.acquire(1);
  CHECK(transport.knows(next));
  pool.release(next);
  OK(pinned_trim(0, nullptr));
  check_nothing_is_held();
}

TEST(a_refusal_is_reported_even_when_only_scraps_of_the_budget_are_left, ANY) {
  Transport transport;
  Pool pool([&](auto &it) { transport.attach(it); });
  transport.refuse = true;
  OK(pinned_set_limit(MiB));
  void *memory = nullptr;
  REFUSED(pinned_pool_acquire(pool, 1, &memory), CANCELLED, "region callback refused");
}

TEST(a_destroy_removes_the_regions_under_pending_blocks, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  Transport transport;
  std::optional<Pool> pool(std::in_place, [&](auto &it) { transport.attach(it); });
  char *block = pool->acquire(1);
  lane.hold_up();
  OK(pinned_free_after(block, lane));
  const ResumeSoon resume(lane);
  pool.reset();
  CHECK(resume.happened() && transport.regions.empty());
}

TEST(a_destroy_outlasts_another_threads_trim, ANY) {
  Transport transport;
  std::optional<Pool> pool(std::in_place, [&](auto &it) { transport.attach(it), it.initial_bytes = MiB; });
  std::atomic<bool> removing = false;
  transport.also = [&] { removing = true, std::this_thread::sleep_for(100ms); };
  std::thread trim([] { OK(pinned_trim(0, nullptr)); });
  CHECK(eventually([&] { return removing.load(); }));
  pool.reset();
  CHECK(transport.regions.empty());
  trim.join();
}
