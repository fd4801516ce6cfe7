// Layouts for tests, and a model of what their copies do.
#pragma once

#include "copier.hpp"

using Ids = std::vector<int64_t>;

inline pinned_status_t try_layout(pinned_copier_t *copier, const std::vector<pinned_plane_t> &planes,
                                  size_t host_blocks, size_t device_blocks, pinned_layout_t **layout) {
  pinned_layout_config_t config = PINNED_INIT(pinned_layout_config_t);
  config.planes = planes.data(), config.plane_count = planes.size();
  config.host_blocks = host_blocks, config.device_blocks = device_blocks;
  const pinned_status_t status = pinned_layout_create(copier, &config, layout);
  CHECK_EQ(*layout != nullptr, status == PINNED_OK);
  return status;
}

inline pinned_blocks_t blocks_at(const void *host_ids, const void *device_ids, size_t count) {
  pinned_blocks_t blocks = PINNED_INIT(pinned_blocks_t);
  blocks.host_ids = host_ids, blocks.device_ids = device_ids, blocks.count = count;
  return blocks;
}

class Layout {
public:
  Layout(pinned_copier_t *copier, const std::vector<pinned_plane_t> &planes, size_t host_blocks, size_t device_blocks) {
    OK(try_layout(copier, planes, host_blocks, device_blocks, &layout_));
  }
  Layout(const Layout &) = delete;
  ~Layout() { destroy(); }
  operator pinned_layout_t *() const { return layout_; }
  void destroy() { OK(pinned_layout_destroy(layout_)), layout_ = nullptr; }

  pinned_status_t upload(const pinned_blocks_t &blocks, cu::Stream stream) const {
    return pinned_upload_blocks(layout_, &blocks, stream);
  }
  pinned_status_t download(const pinned_blocks_t &blocks, cu::Stream stream) const {
    return pinned_download_blocks(layout_, &blocks, stream);
  }
  pinned_status_t upload(const Ids &host_ids, const Ids &device_ids, cu::Stream stream) const {
    return upload(blocks_at(host_ids.data(), device_ids.data(), host_ids.size()), stream);
  }
  pinned_status_t download(const Ids &host_ids, const Ids &device_ids, cu::Stream stream) const {
    return download(blocks_at(host_ids.data(), device_ids.data(), host_ids.size()), stream);
  }

private:
  pinned_layout_t *layout_ = nullptr;
};

// A host block holds a piece of each plane, and the GPU has an array of `device_blocks` for each plane.
inline std::vector<pinned_plane_t> block_major(void *host, char *device, size_t planes, size_t piece,
                                               size_t device_blocks) {
  std::vector<pinned_plane_t> all;
  for (size_t plane = 0; plane < planes; plane++)
    all.push_back({static_cast<char *>(host) + plane * piece, planes * piece, device + plane * device_blocks * piece,
                   piece, piece});
  return all;
}

// It goes by the driver alone, and waits for the lane.
inline void write_gpu(const Lane &lane, void *device, const void *bytes, size_t size) {
  CU(MemcpyHtoDAsync(cu::DevicePointer(device), bytes, size, lane.stream));
  CU(StreamSynchronize(lane.stream));
}

// A block-major cache of 8 blocks in memory of ours. The host's end has a pattern, and the GPU's has zeroes.
struct Cache {
  static constexpr size_t blocks = 8, planes = 4, piece = 512, size = blocks * planes * piece;

  explicit Cache(const Configure<pinned_copier_config_t> &configure = [](pinned_copier_config_t &) {})
      : copier(configure) {
    fill(host, size, 1), write_gpu(lane, device, Bytes(size).data(), size);
  }
  ~Cache() { layout.destroy(), OK(pinned_free(host)), OK(pinned_device_free(device)); }

  static std::vector<pinned_plane_t> planes_of(void *host, char *device) {
    return block_major(host, device, planes, piece, blocks);
  }

  // Whether block `i` at `device` holds block `sources[i]` of the pattern. For -1, and past the list, it has zeroes.
  static bool gpu_has(const Lane &lane, const char *device, const Ids &sources) {
    const Bytes pattern = pattern_of(size, 1);
    Bytes expected(size);
    for (size_t block = 0; block < sources.size(); block++)
      for (size_t plane = 0; plane < planes && sources[block] >= 0; plane++)
        std::memcpy(&expected[(plane * blocks + block) * piece], &pattern[(sources[block] * planes + plane) * piece],
                    piece);
    return read_gpu(lane, device, size) == expected;
  }
  bool gpu_has(const Ids &sources) const { return gpu_has(lane, device, sources); }

  const Copier copier;
  Lane lane;
  char *host = allocate(size), *device = device_alloc(size);
  Layout layout{copier, planes_of(host, device), blocks, blocks};
};
