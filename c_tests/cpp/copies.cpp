// The copier's 2D copies, and its reads and writes of files.
#include "expect.hpp"

#include <numeric>
#include <unistd.h>

namespace {

// A tensor on the GPU and one on the host, each with a file that holds its seed's pattern from byte 5 on.
struct TwoTensors {
  static constexpr size_t size = MiB + 3;

  TwoTensors() {
    for (int i : {0, 1}) CHECK(pwrite(copies[i].fd, pattern_of(size, i).data(), size, 5) == size);
  }
  bool are_loaded() const { return lane.received(size, 0) && holds(host.data(), size, 1); }

  const bool has_gpu = cu::use_gpu();
  const Lane lane{size};
  const pinned::copier copier;
  Bytes host = Bytes(size);
  std::vector<pinned_file_copy_t> copies = {{on_gpu(lane), size, 5, fileno(std::tmpfile()), 0},
                                            {host.data(), size, 5, fileno(std::tmpfile()), 0}};
};

} // namespace

TEST(a_copier_packs_columns_and_spreads_them_again, CUDA) {
  CHECK(cu::use_gpu());
  const Lane lane;
  const pinned::copier copier;
  std::vector<char> matrix(12), back(7, -1);
  std::iota(matrix.begin(), matrix.end(), 0);
  copier.copy_2d(on_gpu(lane), 2, &matrix[1], 4, 2, 3, lane);
  CHECK(read_gpu(lane, on_gpu(lane), 6) == Bytes({1, 2, 5, 6, 9, 10}));
  copier.copy_2d(back.data(), 3, on_gpu(lane), 2, 1, 3, lane);
  CHECK(back == Bytes({1, char(-1), char(-1), 5, char(-1), char(-1), 9}));
  THROWS(INVALID_ARGUMENT, "src_pitch", copier.copy_2d(on_gpu(lane), 4, matrix.data(), 3, 4, 2, lane));
}

TEST(a_copier_loads_tensors_and_saves_them_to_other_files, CUDA) {
  TwoTensors it;
  it.copier.read_files(it.copies, {}, it.lane);
  CHECK(it.are_loaded());

  for (pinned_file_copy_t &copy : it.copies) copy.fd = fileno(std::tmpfile()), copy.offset = 0;
  pinned::error outcome;
  it.copier.read_files(it.copies, {}, it.lane, &outcome);
  HOLDS(outcome, IO, "copies[");
  it.copier.write_files(it.copies, {}, it.lane, &outcome);
  CHECK(!outcome);
  Bytes saved(it.size + 1);
  for (int i : {0, 1})
    CHECK(pread(it.copies[i].fd, saved.data(), saved.size(), 0) == it.size && holds(saved.data(), it.size, i));
}

TEST(a_closure_sees_the_progress_of_files_and_can_cancel, CUDA) {
  const TwoTensors it;
  std::vector<uint64_t> seen;
  it.copier.read_files(it.copies, {}, it.lane, [&](uint64_t done, uint64_t total) {
    CHECK_EQ(total, 2 * it.size);
    seen.push_back(done);
  });
  CHECK(it.are_loaded() && seen.front() == 0 && seen.back() == 2 * it.size);

  it.copier.write_files(it.copies, {}, it.lane, [](uint64_t, uint64_t) { return true; });
  CHECK_EQ(it.copier.stats().written_file_bytes, 2 * it.size);
  const auto cancel = [](uint64_t, uint64_t) { return false; };
  THROWS(CANCELLED, "bytes were done", it.copier.write_files(it.copies, {}, it.lane, cancel));

  pinned_file_options_t unknown{};
  unknown.flags = PINNED_ZERO;
  THROWS(INVALID_ARGUMENT, "flags", it.copier.read_files(it.copies, unknown, it.lane, cancel));
}

TEST(an_exception_in_progress_reaches_the_caller_and_leaves_the_copier_usable, CUDA) {
  const TwoTensors it;
  pinned::error stored;
  for (pinned::error *outcome : {static_cast<pinned::error *>(nullptr), &stored})
    for (uint64_t from : {uint64_t{1}, 2 * it.size, uint64_t{0}}) {
      const auto throw_done = [&](uint64_t done, uint64_t) {
        if (done >= from) throw done;
      };
      try {
        it.copier.read_files(it.copies, {}, it.lane, throw_done, outcome);
        CHECK(!"the exception was lost");
      } catch (uint64_t done) {
        CHECK_LE(from, done);
      }
    }
  HOLDS(stored, CANCELLED, "");
  it.copier.read_files(it.copies, {}, it.lane);
  CHECK(it.are_loaded());
  CHECK(eventually([&] { return it.copier.stats().staging_in_use_bytes == 0; }));
}
