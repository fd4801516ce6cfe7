// Seeded random programs, checked at each step against a simple model of a pool.
#include "support/gpu.hpp"

#include <map>

namespace {

class Model {
public:
  Model(unsigned seed, std::vector<Lane> &lanes)
      : random_(seed), lanes_(lanes), held_up_(lanes.size()), slot_(seed % 3 == 2 ? 48 * KiB : 0),
        pool_([&](auto &config) {
          config.max_bytes = seed % 2 ? 8 * MiB : 0;
          config.keep_bytes = seed % 5 == 4 ? 2 * MiB : 0;
          config.block_size = slot_, config.max_blocks = slot_ ? max_slots : 0;
        }),
        limited_(seed % 2) {}

  void step() {
    const size_t choice = pick(100), lane = pick(lanes_.size());
    if (choice < 40)
      acquire();
    else if (choice < 80)
      use_or_release(lane);
    else if (choice < 90)
      held_up_[lane] ? finish(lane) : hold_up(lane);
    // These wait for the GPU where memory is registered.
    else if (choice < 93 && !any_held_up())
      choice == 90 ? OK(pinned_pool_invalidate(pool_)) : void(pool_.trim(pick(3) * MiB));
    else if (choice > 95)
      compare();
  }

  void end() {
    for (size_t lane = 0; lane < lanes_.size(); lane++) finish(lane);
    for (auto &[address, block] : blocks_) pool_.release(address);
    blocks_.clear();
    pool_.trim();
    compare();
    CHECK_EQ(pool_.stats().held_bytes, 0);
  }

private:
  static constexpr size_t max_slots = 12;

  // A block that is out, or that is released and has a use on a lane that is held up.
  struct Block {
    size_t size;
    uint64_t seed;
    bool out = true;
    unsigned lanes = 0;
  };

  size_t pick(size_t count) { return random_() % count; }
  bool any_held_up() const { return std::count(held_up_.begin(), held_up_.end(), true) > 0; }
  bool is_slot(size_t size) const { return size <= slot_; }

  void acquire() {
    const size_t size = 1 + pick(size_t{512} << pick(13));
    const size_t slots =
        std::count_if(blocks_.begin(), blocks_.end(), [&](auto &it) { return is_slot(it.second.size); });
    void *got = nullptr;
    const pinned_status_t status = pinned_pool_acquire(pool_, size, &got);
    if (is_slot(size) && slots == max_slots)
      CHECK_EQ(status, PINNED_ERR_EXHAUSTED);
    else if (!limited_)
      OK(status);
    if (status != PINNED_OK) return REFUSED(status, EXHAUSTED, "");
    char *address = static_cast<char *>(got);
    const auto next = blocks_.lower_bound(address);
    CHECK(next == blocks_.end() || address + size <= next->first);
    CHECK(next == blocks_.begin() || std::prev(next)->first + std::prev(next)->second.size <= address);
    fill(address, std::min(size, 4 * KiB), blocks_.emplace(address, Block{size, random_()}).first->second.seed);
    served_++;
  }

  void use_or_release(size_t lane) {
    if (blocks_.empty()) return;
    auto &[address, block] = *std::next(blocks_.begin(), pick(blocks_.size()));
    if (!block.out) return REFUSED(pinned_free(address), DOUBLE_FREE, "");
    CHECK(query(address + pick(block.size)).base == address);
    const size_t way = pick(4);
    if (way == 0) OK(pinned_record_use(address + pick(block.size), lanes_[lane]));
    if (way == 1) OK(pinned_pool_release_after(pool_, address, lanes_[lane]));
    if (way == 2) pool_.release(address);
    if (way == 3) CHECK_EQ(pinned_wait(address, 0), block.lanes ? PINNED_ERR_TIMEOUT : PINNED_OK);
    if (way < 2) held_up_[lane] ? void(block.lanes |= 1u << lane) : CU(StreamSynchronize(lanes_[lane]));
    block.out = way == 0 || way == 3;
    if (!block.out && !block.lanes) blocks_.erase(address);
  }

  void hold_up(size_t lane) {
    lanes_[lane].hold_up();
    held_up_[lane] = true;
  }

  void finish(size_t lane) {
    for (auto &[address, block] : blocks_) CHECK(holds(address, std::min(block.size, 4 * KiB), block.seed));
    lanes_[lane].finish();
    held_up_[lane] = false;
    for (auto it = blocks_.begin(); it != blocks_.end();)
      it = (it->second.lanes &= ~(1u << lane)) || it->second.out ? std::next(it) : blocks_.erase(it);
  }

  void compare() const {
    size_t out = 0, requested = 0, pending = 0, most_pending = 0;
    for (auto &[address, block] : blocks_) {
      out += block.out;
      (block.out ? requested : pending) += block.size;
      if (!block.out) most_pending += std::max(block.size * 5 / 4, slot_) + 4 * KiB;
    }
    const pinned_stats_t stats = pool_.stats();
    CHECK(stats.in_use_blocks == out && stats.requested_bytes == requested && stats.hits + stats.misses == served_);
    CHECK(pending <= stats.pending_bytes && stats.pending_bytes <= most_pending && stats.quarantined_bytes == 0);
  }

  std::mt19937_64 random_;
  std::vector<Lane> &lanes_;
  std::vector<bool> held_up_;
  size_t slot_;
  Pool pool_;
  bool limited_;
  std::map<char *, Block> blocks_;
  size_t served_ = 0;
};

} // namespace

TEST(random_programs_agree_with_the_model, CUDA) {
  CHECK(cu::use_gpu());
  std::vector<Lane> lanes(3);
  for (unsigned seed = 0; seed < 30; seed++) {
    in_case("seed " + std::to_string(seed));
    Model model(seed, lanes);
    for (int step = 0; step < 1500; step++) model.step();
    model.end();
  }
}
