// pinned::layout.
#include "expect.hpp"

#include <array>

TEST(a_layout_takes_ranges_of_ids_on_the_host_and_on_the_gpu, CUDA) {
  const pinned::copier copier;
  CHECK(cu::use_gpu());
  const Lane lane;
  pinned::buffer<int> host(4);
  pinned::device_buffer<int> device(0, 2);
  pinned::device_buffer<int32_t> on_gpu(0, 2);
  for (int i = 0; i < 4; i++) host[i] = 10 + i;
  const pinned_plane_t planes[] = {{host.data(), sizeof(int), device.data(), sizeof(int), sizeof(int)}};
  THROWS(INVALID_ARGUMENT, "planes[0]: device", pinned::layout(copier, planes, 4, 3));

  pinned::layout layout, made(copier, planes, 4, 2);
  layout = std::move(made);
  CHECK(!made.get());
  layout.upload(std::vector<int64_t>{3, 2}, std::vector<int64_t>{0, 1}, lane);
  copier.write(on_gpu, 0, std::array<int32_t, 2>{1, 0}, lane);
  layout.download(std::array<int32_t, 2>{0, 1}, on_gpu, lane);
  CU(StreamSynchronize(lane.stream));
  CHECK(host[0] == 12 && host[1] == 13);

  THROWS(INVALID_ARGUMENT, "3 host ids and 2 device ids", layout.upload(std::vector<int32_t>(3), on_gpu, lane));
  pinned::error outcome;
  pinned_blocks_t blocks{};
  blocks.first_plane = 2;
  layout.download(blocks, lane, &outcome);
  HOLDS(outcome, INVALID_ARGUMENT, "first_plane is 2");
  pinned::layout::adopt(layout.detach()).destroy();
}
