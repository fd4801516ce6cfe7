// pinned_upload_file with O_DIRECT, on file systems whose reads are short, need more alignment, or are refused.
#include "support/copier.hpp"

#include <fcntl.h>
#include <unistd.h>

namespace {

// A direct descriptor whose reads are answered from memory, under the rules that a test sets.
class DirectFile {
public:
  DirectFile() {
    char name[] = "direct-XXXXXX";
    fd = mkstemp(name);
    CHECK(fd >= 0 && unlink(name) == 0 && ftruncate(fd, contents.size()) == 0);
    if (fcntl(fd, F_SETFL, O_DIRECT) != 0) skip("this file system takes no O_DIRECT");
    os::on("pread", [this](long *with) { return read(with[1], with[2], with[3]); });
    os::on("statx", [this](long *with) { return describe(reinterpret_cast<uint32_t *>(with[4])); });
  }

  void check_upload(const Copier &copier, const Lane &lane, size_t offset, size_t size) const {
    in_case(std::to_string(size) + " bytes from " + std::to_string(offset));
    write_gpu(lane, Bytes(size));
    OK(pinned_upload_file(copier, on_gpu(lane), fd, offset, size, lane));
    CHECK(read_gpu(lane, on_gpu(lane), size) == Bytes(&contents[offset], &contents[offset] + size));
  }

  void check_uploads(const Copier &copier, const Lane &lane) const {
    check_upload(copier, lane, 0, contents.size());
    check_upload(copier, lane, 70001, 3 * MiB);
    check_upload(copier, lane, 5000, 1);
    check_upload(copier, lane, contents.size() - 9, 9);
  }

  const Bytes contents = pattern_of(4 * MiB + 1234, 1);
  int fd;
  size_t end = contents.size(), longest_read = SIZE_MAX, memory_alignment = 512, offset_alignment = 512;
  bool has_statx = true;

private:
  std::optional<long> read(size_t to, size_t size, size_t offset) const {
    if (offset >= end) return 0;
    if (to % memory_alignment || size % offset_alignment || offset % offset_alignment) return os::refuse(EINVAL);
    // A device may write all that it was asked for.
    std::memset(reinterpret_cast<void *>(to), 0xEE, std::min(size, longest_read));
    size = std::min({size, longest_read, end - offset});
    std::memcpy(reinterpret_cast<void *>(to), &contents[offset], size);
    return size;
  }

  // Headers from before Linux 6.1 lack these fields of struct statx.
  std::optional<long> describe(uint32_t *words) const {
    constexpr uint32_t mask = 0, dio_mem_align = 38, dio_offset_align = 39, has_dio_alignment = 0x2000;
    if (!has_statx) return os::refuse(ENOSYS);
    words[mask] = has_dio_alignment, words[dio_mem_align] = memory_alignment,
    words[dio_offset_align] = offset_alignment;
    return 0;
  }
};

} // namespace

TEST(a_short_direct_read_is_continued, CUDA) {
  DirectFile file;
  const Copier copier;
  const Lane lane(5 * MiB);
  for (size_t longest : {64 * KiB - 512, size_t{1536}}) {
    file.longest_read = longest;
    file.check_uploads(copier, lane);
  }
  file.longest_read = 100001, file.offset_alignment = 4096;
  file.check_uploads(copier, lane);
}

TEST(a_direct_file_that_is_cut_short_says_where_it_ends, CUDA) {
  DirectFile file;
  const Copier copier;
  const Lane lane(5 * MiB);
  file.end = 3000001;
  REFUSED(pinned_upload_file(copier, on_gpu(lane), file.fd, 0, 4 * MiB, lane), IO, "ends at offset 3000001");
}

TEST(direct_reads_have_the_alignment_that_statx_asks_for, CUDA) {
  DirectFile file;
  for (size_t staging : {size_t{0}, MiB}) {
    const Copier copier([&](auto &it) { it.staging_bytes = staging; });
    const Lane lane(5 * MiB);
    for (auto alignments : {std::pair<size_t, size_t>{512, 64 * KiB}, {64 * KiB, 512}, {256 * KiB, MiB}}) {
      std::tie(file.memory_alignment, file.offset_alignment) = alignments;
      file.check_uploads(copier, lane);
    }
  }
}

TEST(direct_reads_are_aligned_to_a_page_without_statx, CUDA) {
  DirectFile file;
  const Copier copier;
  const Lane lane(5 * MiB);
  file.has_statx = false, file.memory_alignment = file.offset_alignment = 4096;
  file.check_uploads(copier, lane);
}

TEST(a_direct_read_that_is_refused_names_its_cause, CUDA) {
  DirectFile file;
  const Copier copier;
  const Lane lane;
  file.has_statx = false, file.offset_alignment = MiB;
  REFUSED(pinned_upload_file(copier, on_gpu(lane), file.fd, 0, 100, lane), IO, "O_DIRECT");
  CHECK(fcntl(file.fd, F_SETFL, 0) == 0);
  REFUSED(pinned_upload_file(copier, on_gpu(lane), file.fd, 0, 100, lane), IO, "Invalid argument");
  CHECK(!std::strstr(pinned_last_error(), "O_DIRECT"));
}
