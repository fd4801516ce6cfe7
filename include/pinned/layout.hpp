// Copies of a cache's blocks by number.
#ifndef PINNED_LAYOUT_HPP
#define PINNED_LAYOUT_HPP

#include "copier.hpp"

#include <iterator>

namespace pinned {
inline namespace PINNED_DETAIL_NAMESPACE {

/// Where the blocks of a cache lie, on the host and on a GPU. It keeps this library's memory under it alive, and works
/// after its copier is destroyed. Its copies never wait for the GPU.
///
/// Its destructor is `destroy`, which WAITS only for the last layout of a destroyed copier.
class layout {
public:
  /// Creates an empty object, to assign to later.
  layout() noexcept = default;
  /// Both constructors WAIT for running kernels.
  layout(const copier &owner, pinned_layout_config_t config, error *outcome = nullptr) {
    pinned_layout_t *made = nullptr;
    config = detail::sized(config);
    check(pinned_layout_create(owner.get(), &config, &made), outcome);
    handle_ = handle(made);
  }
  /// `planes` is a contiguous range of pinned_plane_t.
  template <class Range>
  layout(const copier &owner, const Range &planes, size_t host_blocks, size_t device_blocks, error *outcome = nullptr)
      : layout(owner, config_of(std::data(planes), std::size(planes), host_blocks, device_blocks), outcome) {}

  /// Takes ownership of a handle. Null creates an empty object.
  static layout adopt(pinned_layout_t *raw) noexcept { return layout(handle(raw)); }
  pinned_layout_t *get() const noexcept { return handle_.get(); }
  [[nodiscard]] pinned_layout_t *detach() noexcept { return handle_.detach(); }

  /// These call pinned_upload_blocks and pinned_download_blocks.
  void upload(pinned_blocks_t blocks, pinned_stream_t stream, error *outcome = nullptr) const {
    blocks = detail::sized(blocks);
    check(pinned_upload_blocks(get(), &blocks, stream), outcome);
  }
  void download(pinned_blocks_t blocks, pinned_stream_t stream, error *outcome = nullptr) const {
    blocks = detail::sized(blocks);
    check(pinned_download_blocks(get(), &blocks, stream), outcome);
  }

  /// Copies all planes. The ids are two contiguous ranges of one length, both of int32_t or both of int64_t. Each is in
  /// host memory, as a vector is, or in GPU memory, as a device_buffer is.
  template <class HostIds, class DeviceIds>
  void upload(const HostIds &host_ids, const DeviceIds &device_ids, pinned_stream_t stream,
              error *outcome = nullptr) const {
    if (pinned_blocks_t blocks{}; pair_up(host_ids, device_ids, blocks, outcome)) upload(blocks, stream, outcome);
  }
  template <class HostIds, class DeviceIds>
  void download(const HostIds &host_ids, const DeviceIds &device_ids, pinned_stream_t stream,
                error *outcome = nullptr) const {
    if (pinned_blocks_t blocks{}; pair_up(host_ids, device_ids, blocks, outcome)) download(blocks, stream, outcome);
  }

  /// Leaves it empty, even if it fails.
  void destroy(error *outcome = nullptr) { check(pinned_layout_destroy(detach()), outcome); }

private:
  using handle = detail::owned<pinned_layout_t, pinned_layout_destroy>;
  explicit layout(handle made) noexcept : handle_(std::move(made)) {}

  static pinned_layout_config_t config_of(const pinned_plane_t *planes, size_t plane_count, size_t host_blocks,
                                          size_t device_blocks) noexcept {
    pinned_layout_config_t config{};
    config.planes = planes, config.plane_count = plane_count;
    config.host_blocks = host_blocks, config.device_blocks = device_blocks;
    return config;
  }

  template <class HostIds, class DeviceIds>
  static bool pair_up(const HostIds &host_ids, const DeviceIds &device_ids, pinned_blocks_t &blocks, error *outcome) {
    using Id = std::decay_t<decltype(*std::data(host_ids))>;
    static_assert(std::is_same_v<Id, std::decay_t<decltype(*std::data(device_ids))>>,
                  "the host ids and the device ids must have the same type");
    static_assert(std::is_integral_v<Id> && std::is_signed_v<Id> && (sizeof(Id) == 4 || sizeof(Id) == 8),
                  "ids must be int32_t or int64_t");
    blocks.host_ids = std::data(host_ids), blocks.device_ids = std::data(device_ids);
    blocks.count = std::size(host_ids), blocks.id_size = sizeof(Id);
    const size_t device_count = std::size(device_ids);
    return blocks.count == device_count ||
           detail::refuse(outcome, PINNED_ERR_INVALID_ARGUMENT,
                          "there are %zu host ids and %zu device ids; pass equally many", blocks.count, device_count);
  }

  handle handle_;
};

} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
