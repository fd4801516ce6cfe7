// pinned_upload_file.
#include "support/files.hpp"

#include <sys/uio.h>

namespace {

constexpr size_t size = 21 * MiB + 1234;

void check_ranges(int flags) {
  const Bytes contents = pattern_of(size, 1);
  const int fd = file_of(contents, flags);
  for (size_t staging : {size_t{0}, MiB}) {
    const Copier copier([&](auto &it) { it.staging_bytes = staging; });
    const Lane lane(size + 8);
    size_t total = 0;
    for (size_t offset : {size_t{0}, size_t{1}, size_t{4095}, 5 * MiB + 512, size - 1})
      for (size_t wanted : {size_t{1}, size_t{4097}, 3 * MiB + 1, size}) {
        const size_t bytes = std::min(wanted, size - offset);
        in_case(std::to_string(bytes) + " bytes from " + std::to_string(offset));
        Bytes expected = pattern_of(bytes + 8, 2);
        write_gpu(lane, expected);
        std::memcpy(&expected[3], &contents[offset], bytes);
        OK(pinned_upload_file(copier, on_gpu(lane) + 3, fd, offset, bytes, lane));
        CHECK(read_gpu(lane, on_gpu(lane), bytes + 8) == expected);
        total += bytes;
      }
    CHECK(copier.stats().file_bytes == total && copier.bytes_copied() == total && lseek(fd, 0, SEEK_CUR) == 0);
  }
}

} // namespace

TEST(any_range_of_a_file_is_uploaded, CUDA) { check_ranges(O_RDONLY); }

TEST(any_range_of_a_direct_file_is_uploaded, CUDA) { check_ranges(O_RDONLY | O_DIRECT); }

TEST(a_buffered_file_that_is_not_cached_is_read_in_order_by_one_thread_at_a_time, CUDA) {
  constexpr long offset = 4097, bytes = 9 * MiB + 5;
  static std::atomic<long> sample_error, samples, strays, next, out_of_order, longest;
  os::on("preadv2", [](long *with) -> std::optional<long> {
    samples++, strays += with[3] < offset || with[3] >= offset + bytes || int(with[4]) != RWF_NOWAIT;
    return sample_error ? os::refuse(sample_error) : 1;
  });
  // A read that waits gives other threads the time to overtake it.
  os::on("pread", [](long *with) -> std::optional<long> {
    if (with[3] == offset) std::this_thread::sleep_for(20ms);
    out_of_order += next.exchange(with[3] + with[2]) != with[3];
    return longest = std::max(longest.load(), with[2]), std::nullopt;
  });
  const Bytes contents = pattern_of(bytes + 2 * MiB, 1), expected(&contents[offset], &contents[offset + bytes]);
  const Copier copier;
  const Lane lane(bytes);
  auto upload = [&](int fd, int error) {
    sample_error = error, next = offset, samples = out_of_order = longest = 0;
    write_gpu(lane, Bytes(bytes));
    OK(pinned_upload_file(copier, on_gpu(lane), fd, offset, bytes, lane));
    CHECK(read_gpu(lane, on_gpu(lane), bytes) == expected && strays == 0);
  };
  const int fd = file_of(contents);
  upload(fd, EAGAIN);
  CHECK(out_of_order == 0 && longest == 4 * MiB);
  // A cached file is divided among the threads, and so is one whose file system cannot tell.
  for (int error : {0, EOPNOTSUPP}) upload(fd, error), CHECK(samples > 0 && longest == 128 * KiB);
  upload(file_of(contents, O_RDONLY | O_DIRECT), EAGAIN);
  CHECK_EQ(samples, 0);
}

TEST(a_file_is_consumed_even_if_others_hold_all_the_staging, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = MiB; });
  Lane lane(3 * MiB), hog;
  const int fd = file_of(pattern_of(3 * MiB, 1), O_RDWR);
  take_all_staging(copier, hog);
  OK(pinned_upload_file(copier, on_gpu(lane), fd, 0, 3 * MiB, lane));
  CHECK(ftruncate(fd, 0) == 0 && lane.received(3 * MiB, 1) && copier.stats().pageable_bytes == 3 * MiB);
  hog.finish();
}

TEST(a_file_that_plainly_cannot_serve_is_refused_at_once, CUDA) {
  const Copier copier;
  const Lane lane;
  const Bytes contents(1000);
  const int fd = file_of(contents);
  char *gpu = on_gpu(lane);
  REFUSED(pinned_upload_file(copier, gpu, fd, 1, 1000, lane), IO, "ends at offset 1000");
  REFUSED(pinned_upload_file(copier, gpu, file_of({}), 5, 1, lane), IO, "ends at or before offset 5");
  REFUSED(pinned_upload_file(copier, gpu, fd, UINT64_MAX, 2, lane), INVALID_ARGUMENT, "no file is that long");
  REFUSED(pinned_upload_file(copier, gpu, -1, 0, 1, lane), INVALID_ARGUMENT, "Bad file descriptor");
  REFUSED(pinned_upload_file(copier, gpu, file_of(contents, O_WRONLY), 0, 1, lane), INVALID_ARGUMENT, "writing only");
  REFUSED(pinned_upload_file(copier, gpu, open(".", O_RDONLY), 0, 1, lane), IO, "Is a directory");
  REFUSED(pinned_upload_file(copier, gpu + MiB - 1, fd, 0, 2, lane), INVALID_ARGUMENT, "run past");
  int ends[2];
  CHECK(pipe(ends) == 0);
  REFUSED(pinned_upload_file(copier, gpu, ends[0], 0, 1, lane), IO, "Illegal seek");
  OK(pinned_upload_file(copier, nullptr, -1, 0, 0, lane));
  CHECK_EQ(copier.bytes_copied(), 0);
}

TEST(a_read_that_fails_midway_says_where_and_leaks_nothing, CUDA) {
  // Reads are interrupted or short all along, and from `bad` on they fail, or find the end of the file.
  static std::atomic<long> bad, error, calls;
  os::on("pread", [](long *with) -> std::optional<long> {
    if (++calls % 5 == 0) return os::refuse(EINTR);
    if (with[3] >= bad) return error ? os::refuse(error) : 0;
    return with[2] = std::min({with[2], bad - with[3], 300001L}), std::nullopt;
  });
  const Copier copier;
  const Lane lane(size);
  const int fd = file_of(pattern_of(size, 1));
  bad = 13000001, error = EIO;
  REFUSED(pinned_upload_file(copier, on_gpu(lane), fd, 7, size - 7, lane), IO,
          "at offset 13000001: Input/output error");
  error = 0;
  REFUSED(pinned_upload_file(copier, on_gpu(lane), fd, 0, size, lane), IO, "ends at offset 13000001");
  bad = size;
  OK(pinned_upload_file(copier, on_gpu(lane), fd, 0, size, lane));
  CHECK(lane.received(size, 1) && copier.stats().staging_in_use_bytes == 0);
}
