// Runs the code of docs/cpp.md.
#include "expect.hpp"

#include <numeric>

// The includes of the page are all made above, so they do nothing in here.
namespace page {
#include "manual/cpp.inc"
}

TEST(the_manuals_first_example_delivers_a_buffer_that_it_dropped, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  const pinned::copier copier;
  pinned::device_buffer<int> device(0, 1000);
  pinned::buffer<int>(1000).free();
  lane.hold_up();
  page::send_positions(copier, device, lane);
  pinned::buffer<int> next(1000);
  std::fill(next.begin(), next.end(), -1);
  lane.finish();
  std::vector<int> seen(1000);
  copier.read(seen, device, 0, lane);
  CHECK(seen[0] == 0 && seen[999] == 999);
}

TEST(the_manuals_slices_and_containers_share_a_pool, ANY) {
  const pinned::pool pool = page::make_staging();
  const auto [keys, values] = page::keys_and_values(pool, 100);
  CHECK(keys.end() == values.begin() && values.size() == 100);
  CHECK_EQ(page::tokens_in(pool).back(), 3);
  CHECK(pool.stats().in_use_blocks == 1 && pool.stats().limit_bytes == 64 * MiB);
}

TEST(the_manuals_error_handling_halves_a_request_until_it_fits, ANY) {
  const pinned::pool pool = page::make_staging();
  CHECK_EQ(page::largest_up_to(pool, 200 * MiB).size(), 50 * MiB);
  pool.close();
  CHECK(page::largest_up_to(pool, MiB).empty());
}

TEST(the_manuals_load_is_cancelled_at_its_deadline, CUDA) {
  CHECK(cu::use_gpu());
  const Lane lane;
  const pinned::copier copier;
  FILE *file = std::tmpfile();
  CHECK(std::fwrite(pattern_of(MiB, 1).data(), MiB, 1, file) == 1 && std::fflush(file) == 0);
  const std::vector<pinned_file_copy_t> tensors = {{on_gpu(lane), MiB, 0, fileno(file), 0}};
  THROWS(CANCELLED, "", page::load_until(copier, tensors, std::chrono::steady_clock::now(), lane));
  page::load_until(copier, tensors, std::chrono::steady_clock::now() + 1h, lane);
  CHECK(lane.received(MiB, 1));
}
