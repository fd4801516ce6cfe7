// Blocks by number arrive, and nothing else changes, whatever the sizes, alignments and strides.
#include "support/layout.hpp"

#include <array>
#include <numeric>

namespace {

constexpr size_t room = 2 * MiB;

// A layout in offsets from the start of each end, and one call on it.
struct Case {
  struct Plane {
    size_t offset[2], stride[2], size;
  };
  std::vector<Plane> planes;
  size_t blocks[2] = {}, extent[2] = {};
  Ids ids[2];
  size_t first_plane = 0, plane_count = 0;
};

class Dice {
public:
  explicit Dice(unsigned seed) : random_(seed) {}
  size_t below(size_t bound) { return random_() % bound; }
  size_t pick(std::initializer_list<size_t> choices) { return choices.begin()[below(choices.size())]; }

  Case any_case() {
    Case it;
    const size_t grain = pick({1, 4, 16, 16}), longest = pick({3, 20, 40, 300, 5000});
    const size_t plane_count = longest > 300 ? pick({1, 2, 5}) : pick({1, 2, 7, 16});
    const bool same_sizes = below(2);
    for (size_t plane = 0, size = 0; plane < plane_count; plane++) {
      if (plane == 0 || !same_sizes) size = (below(longest) + grain) / grain * grain;
      it.planes.push_back({{}, {}, !same_sizes && below(6) == 0 ? 0 : size});
    }
    for (int end : {0, 1}) it.blocks[end] = 1 + below(longest > 40 ? 20 : 200), place(it, end, grain);
    pair_up(it, 1 + below(std::min(it.blocks[0], it.blocks[1])));
    if (below(3) == 0) it.first_plane = below(plane_count), it.plane_count = below(plane_count - it.first_plane + 1);
    return it;
  }

  // Lays one end out block by block or plane by plane, with guard bytes between the pieces or without.
  void place(Case &it, int end, size_t grain) {
    const size_t gap = grain * pick({0, 0, 1, 3}), start = grain * (1 + below(16));
    const bool by_block = below(2);
    size_t block = gap, at = start;
    for (const Case::Plane &plane : it.planes) block += plane.size + gap;
    for (Case::Plane &plane : it.planes) {
      plane.offset[end] = at, plane.stride[end] = by_block ? block : plane.size + gap;
      at += (plane.size + gap) * (by_block ? 1 : it.blocks[end]);
    }
    it.extent[end] = start + block * it.blocks[end] + 32;
  }

  // No block occurs twice. The ids are in order or shuffled, and some pairs are padding.
  void pair_up(Case &it, size_t count) {
    const bool shuffled = below(4) > 0, padded = below(2);
    for (int end : {0, 1}) {
      Ids &ids = it.ids[end] = Ids(it.blocks[end]);
      std::iota(ids.begin(), ids.end(), 0);
      if (shuffled) std::shuffle(ids.begin(), ids.end(), random_);
      ids.resize(count);
      for (int64_t &id : ids)
        if (padded && below(8) == 0) id = -1 - int64_t(below(3));
    }
  }

private:
  std::mt19937 random_;
};

class Rig {
public:
  explicit Rig(uint32_t flags) : copier([=](auto &config) { config.flags = flags, config.staging_bytes = MiB; }) {}
  ~Rig() { OK(pinned_free(host_)); }

  // Makes the call, and compares all the bytes of both ends with a model. Bit `end` of `on_gpu` puts its ids there.
  void check(const Case &it, bool up, size_t id_size, size_t ids_on_gpu) {
    CHECK_LE(std::max(it.extent[0], it.extent[1]), room);
    Bytes model[2] = {pattern_of(it.extent[0], ++seed_), pattern_of(it.extent[1], ++seed_)};
    std::memcpy(host_, model[0].data(), it.extent[0]), write_gpu(lane_, model[1]);
    std::vector<pinned_plane_t> planes;
    for (const auto &[offset, stride, size] : it.planes)
      planes.push_back({host_ + offset[0], stride[0], on_gpu(lane_) + offset[1], stride[1], size});
    const Layout layout(copier, planes, it.blocks[0], it.blocks[1]);

    const size_t count = it.ids[0].size();
    std::vector<int32_t> narrow[2];
    const void *ids[2];
    for (int end : {0, 1}) {
      narrow[end].assign(it.ids[end].begin(), it.ids[end].end());
      ids[end] = id_size == 4 ? static_cast<const void *>(narrow[end].data()) : it.ids[end].data();
      char *place = on_gpu(lane_) + room + end * room / 2;
      if (ids_on_gpu >> end & 1) write_gpu(lane_, place, ids[end], count * id_size), ids[end] = place;
    }
    pinned_blocks_t blocks = blocks_at(ids[0], ids[1], count);
    blocks.id_size = id_size, blocks.first_plane = it.first_plane, blocks.plane_count = it.plane_count;
    const uint64_t before = copier.bytes_copied();
    OK(up ? layout.upload(blocks, lane_) : layout.download(blocks, lane_));

    const size_t bytes = apply(it, model, up);
    CHECK(read_gpu(lane_, on_gpu(lane_), it.extent[1]) == model[1]);
    CHECK(std::memcmp(host_, model[0].data(), it.extent[0]) == 0);
    if (ids_on_gpu == 0) CHECK_EQ(copier.bytes_copied() - before, bytes);
  }

  const Copier copier;

private:
  // Returns the number of bytes that it copied.
  static size_t apply(const Case &it, Bytes model[2], bool up) {
    const size_t end_plane = it.plane_count ? it.first_plane + it.plane_count : it.planes.size();
    size_t bytes = 0;
    for (size_t pair = 0; pair < it.ids[0].size(); pair++)
      for (size_t index = it.first_plane; index < end_plane && it.ids[0][pair] >= 0 && it.ids[1][pair] >= 0; index++) {
        const Case::Plane &plane = it.planes[index];
        auto piece = [&](int end) { return &model[end][plane.offset[end] + it.ids[end][pair] * plane.stride[end]]; };
        std::memcpy(piece(up), piece(!up), plane.size), bytes += plane.size;
      }
    return bytes;
  }

  Lane lane_{2 * room};
  char *host_ = allocate(room);
  uint64_t seed_ = 0;
};

void check_random_cases(Rig &rig, unsigned cases, bool has_kernel) {
  for (unsigned seed = 0; seed < cases; seed++) {
    in_case("seed " + std::to_string(seed));
    Dice dice(seed);
    const Case it = dice.any_case();
    const size_t id_size = dice.pick({4, 8}), ids_on_gpu = has_kernel ? dice.pick({0, 0, 1, 2, 3, 3}) : 0;
    rig.check(it, dice.below(2), id_size, ids_on_gpu);
  }
}

// `planes` planes of `size` bytes, of which all `blocks` blocks are paired.
Case regular_case(size_t planes, size_t size, size_t blocks, unsigned seed) {
  Dice dice(seed);
  Case it;
  it.planes.assign(planes, {{}, {}, size});
  for (int end : {0, 1}) it.blocks[end] = blocks, dice.place(it, end, size % 16 ? 1 : 16);
  return dice.pair_up(it, blocks), it;
}

} // namespace

TEST(the_kernel_copies_the_named_blocks_of_any_layout_and_nothing_else, CUDA) {
  Rig rig(0);
  check_random_cases(rig, is_simulated() ? 150 : 1500, true);
  const pinned_copier_stats_t stats = rig.copier.stats();
  CHECK(stats.gathered_bytes > 0 && stats.gathered_bytes == rig.copier.bytes_copied() && stats.out_of_range_ids == 0);
}

TEST(the_driver_copies_the_named_blocks_of_any_layout_and_nothing_else, CUDA) {
  Rig rig(PINNED_NO_KERNEL);
  check_random_cases(rig, 100, false);
  CHECK_EQ(rig.copier.stats().gathered_bytes, 0);
}

TEST(a_layout_may_have_very_many_planes_or_blocks_or_very_long_ones, CUDA) {
  Rig rig(0);
  unsigned seed = 0;
  for (const auto &[planes, size, blocks] : {std::array<size_t, 3>{1100, 32, 3},
                                             {513, 7, 2},
                                             {1, 16, 5000},
                                             {1, 1, 5000},
                                             {2, 300 * KiB, 3},
                                             {1, MiB + 1, 1}})
    for (bool up : {true, false}) {
      in_case(std::to_string(planes) + " planes of " + std::to_string(size));
      rig.check(regular_case(planes, size, blocks, ++seed), up, 8, up ? 0 : 3);
    }
}
