// Copies between the host and a GPU.
#ifndef PINNED_COPIER_HPP
#define PINNED_COPIER_HPP

#include "device_buffer.hpp"
#include "progress.hpp"

#include <iterator>

namespace pinned {
inline namespace PINNED_DETAIL_NAMESPACE {

/// Every copy is in the order of its stream. A copy of pinned memory never waits for the GPU, and is recorded as a use
/// of this library's blocks, registrations and device buffers. A copy of pageable memory or a file may WAIT for the
/// stream, and has finished with that memory when it returns.
///
/// Its destructor is `destroy`, which WAITS for all work on every GPU in use.
class copier {
public:
  /// For the current GPU. Both constructors WAIT for running kernels.
  copier() : copier(pinned_copier_config_t{}) {}
  explicit copier(pinned_copier_config_t config, error *outcome = nullptr) {
    pinned_copier_t *made = nullptr;
    config = detail::sized(config);
    check(pinned_copier_create(&config, &made), outcome);
    handle_ = handle(made);
  }

  /// Takes ownership of a handle. Null creates an empty object, to assign to later.
  static copier adopt(pinned_copier_t *raw) noexcept { return copier(handle(raw)); }
  pinned_copier_t *get() const noexcept { return handle_.get(); }
  [[nodiscard]] pinned_copier_t *detach() noexcept { return handle_.detach(); }

  void upload(void *device_dst, const void *src, size_t bytes, pinned_stream_t stream, error *outcome = nullptr) const {
    check(pinned_upload(get(), device_dst, src, bytes, stream), outcome);
  }
  void download(void *dst, const void *device_src, size_t bytes, pinned_stream_t stream,
                error *outcome = nullptr) const {
    check(pinned_download(get(), dst, device_src, bytes, stream), outcome);
  }
  void upload_file(void *device_dst, int fd, uint64_t offset, size_t bytes, pinned_stream_t stream,
                   error *outcome = nullptr) const {
    check(pinned_upload_file(get(), device_dst, fd, offset, bytes, stream), outcome);
  }
  /// `copies` is a contiguous range of pinned_copy_t.
  template <class Range> void copy_batch(const Range &copies, pinned_stream_t stream, error *outcome = nullptr) const {
    check(pinned_copy_batch(get(), std::data(copies), std::size(copies), stream), outcome);
  }
  /// The pitches and the width are in bytes.
  void copy_2d(void *dst, size_t dst_pitch, const void *src, size_t src_pitch, size_t width, size_t height,
               pinned_stream_t stream, error *outcome = nullptr) const {
    check(pinned_copy_2d(get(), dst, dst_pitch, src, src_pitch, width, height, stream), outcome);
  }

  /// `copies` is a contiguous range of pinned_file_copy_t. A write WAITS for `stream`, and a read may.
  template <class Range>
  void read_files(const Range &copies, pinned_file_options_t options, pinned_stream_t stream,
                  error *outcome = nullptr) const {
    check(copy_files(pinned_read_files, copies, options, stream), outcome);
  }
  template <class Range>
  void write_files(const Range &copies, pinned_file_options_t options, pinned_stream_t stream,
                   error *outcome = nullptr) const {
    check(copy_files(pinned_write_files, copies, options, stream), outcome);
  }
  /// The same, with `progress(done_bytes, total_bytes)` in place of the options' callback. It returns nothing, or a
  /// bool that is true to go on and false to cancel. An exception in it cancels the call too, and is thrown again once
  /// the copier has finished with the memory, whether or not there is an `outcome`.
  template <class Range, class Progress, class = detail::if_progress<Progress>>
  void read_files(const Range &copies, pinned_file_options_t options, pinned_stream_t stream, Progress &&progress,
                  error *outcome = nullptr) const {
    copy_files_reporting(pinned_read_files, copies, options, stream, progress, outcome);
  }
  template <class Range, class Progress, class = detail::if_progress<Progress>>
  void write_files(const Range &copies, pinned_file_options_t options, pinned_stream_t stream, Progress &&progress,
                   error *outcome = nullptr) const {
    copy_files_reporting(pinned_write_files, copies, options, stream, progress, outcome);
  }

  /// Uploads all of `src`, a contiguous range of T such as a buffer, a slice or a vector, to the elements of `dst` from
  /// `offset` on. A range that passes the end of `dst` is refused.
  template <class T, class Range>
  void write(device_buffer<T> &dst, size_t offset, const Range &src, pinned_stream_t stream,
             error *outcome = nullptr) const {
    if (fits(dst, offset, src, outcome))
      upload(dst.data() + offset, std::data(src), std::size(src) * sizeof(T), stream, outcome);
  }
  /// Like `write`, from the GPU to the host: fills all of `dst`. If that is pinned, wait for it before reading it.
  template <class Range, class T>
  void read(Range &&dst, const device_buffer<T> &src, size_t offset, pinned_stream_t stream,
            error *outcome = nullptr) const {
    if (fits(src, offset, dst, outcome))
      download(std::data(dst), src.data() + offset, std::size(dst) * sizeof(T), stream, outcome);
  }

  pinned_copier_stats_t stats(error *outcome = nullptr) const {
    pinned_copier_stats_t snapshot = PINNED_INIT(pinned_copier_stats_t);
    check(pinned_copier_stats(get(), &snapshot), outcome);
    return snapshot;
  }
  /// Leaves it empty, even if it fails.
  void destroy(error *outcome = nullptr) { check(pinned_copier_destroy(detach()), outcome); }

private:
  using handle = detail::owned<pinned_copier_t, pinned_copier_destroy>;
  explicit copier(handle made) noexcept : handle_(std::move(made)) {}

  template <class Call, class Range>
  pinned_status_t copy_files(Call call, const Range &copies, pinned_file_options_t options,
                             pinned_stream_t stream) const {
    options = detail::sized(options);
    return call(get(), std::data(copies), std::size(copies), &options, stream);
  }
  template <class Call, class Range, class Progress>
  void copy_files_reporting(Call call, const Range &copies, pinned_file_options_t options, pinned_stream_t stream,
                            Progress &progress, error *outcome) const {
    detail::progress_adapter<Progress> adapter(progress);
    options.progress = adapter.callback, options.progress_data = &adapter;
    adapter.finish(copy_files(call, copies, options, stream), outcome);
  }

  // The C calls know the bytes that were allocated, but an adopted buffer may have fewer elements.
  template <class T, class Range>
  static bool fits(const device_buffer<T> &device, size_t offset, const Range &host, error *outcome) {
    static_assert(std::is_same_v<const std::remove_reference_t<decltype(*std::begin(host))>, const T>,
                  "the host range and the device buffer must have the same element type");
    const size_t count = std::size(host);
    return (offset <= device.size() && count <= device.size() - offset) ||
           detail::refuse(outcome, PINNED_ERR_INVALID_ARGUMENT,
                          "%zu elements from offset %zu pass the end of a device buffer of %zu; copy fewer", count,
                          offset, device.size());
  }

  handle handle_;
};

} // namespace PINNED_DETAIL_NAMESPACE
} // namespace pinned

#endif
