// pinned_write_files. What it has in common with pinned_read_files is in file_lists.cpp.
#include "support/files.hpp"
#include "support/mirror.hpp"

#include <fstream>
#include <sys/resource.h>
#include <sys/stat.h>
#include <utility>

namespace {

// A file, with a record of what it should hold.
struct Target {
  Target(size_t size, int flags) : expected(pattern_of(size, size)), fd(file_of(expected, flags)) {}
  Target(const Target &) = delete;
  ~Target() { close(fd); }

  pinned_file_copy_t expect(const Mirror &memory, size_t at, size_t bytes, size_t offset) {
    if (bytes > 0) expected.resize(std::max(expected.size(), offset + bytes));
    if (bytes > 0) std::memcpy(&expected[offset], &memory.expected[at], bytes);
    return {memory.base + at, bytes, offset, fd, 0};
  }
  bool is_true() const { return contents_of(fd) == expected; }

  Bytes expected;
  int fd;
};

// Adds writes to about the first `end` bytes of a file. They follow one another, or leave gaps.
void add_random_writes(FileList &list, Target &file, size_t end, const std::vector<Mirror> &memories,
                       std::mt19937 &random) {
  const Mirror *memory = &memories[0];
  for (size_t offset = random() % 5000; offset < end;) {
    if (random() % 3 == 0) memory = &memories[random() % memories.size()];
    size_t bytes = random_size(random, 640 * KiB) - 1, at = random() % (memory->expected.size() - bytes);
    if (random() % 3 == 0) offset += random_size(random, 20 * KiB);
    // A direct write can go straight from memory if everything is aligned.
    if (random() % 6 == 0) offset += -offset % (4 * KiB), bytes -= bytes % (4 * KiB), at -= at % (4 * KiB);
    list.push_back(file.expect(*memory, at, bytes, offset));
    offset += bytes;
  }
}

void check_random_writes(const Copier &copier, const Lane &lane, const std::vector<Mirror> &memories, int flags,
                         std::mt19937 &random) {
  // The first file keeps its size, and the others grow.
  Target files[] = {{2 * MiB + 123, flags}, {100'001, flags}, {0, flags}};
  FileList list;
  for (auto [file, end] : {std::pair{&files[0], MiB}, {&files[1], 200 * KiB}, {&files[2], 300 * KiB}})
    add_random_writes(list, *file, end, memories, random);
  if (random() % 2) std::shuffle(list.begin(), list.end(), random);
  const pinned_copier_stats_t before = copier.stats();
  uint64_t total = 0;
  for (const pinned_file_copy_t &entry : list) total += entry.size;
  CHECK_EQ(lseek(files[0].fd, 5, SEEK_SET), 5);
  const int status = fcntl(files[0].fd, F_GETFL);
  OK(copy_files(pinned_write_files, copier, list, lane));
  for (const Target &file : files) CHECK(file.is_true());
  CHECK(lseek(files[0].fd, 0, SEEK_CUR) == 5 && fcntl(files[0].fd, F_GETFL) == status);
  CHECK_EQ(copier.stats().written_file_bytes - before.written_file_bytes, total);
  CHECK_EQ(copier.stats().file_bytes, before.file_bytes);
}

void check_every_copier(int flags) {
  CHECK(cu::use_gpu());
  const Lane lane;
  const std::vector<Mirror> on_gpu = {{lane, Memory::gpu, MiB}}, managed = {{lane, Memory::managed, MiB}};
  std::vector<Mirror> anywhere = on_gpu;
  for (Memory kind : {Memory::pinned, Memory::pageable, Memory::mixed}) anywhere.emplace_back(lane, kind, MiB);
  std::mt19937 random(flags);
  with_each_copier([&](const Copier &copier) {
    check_random_writes(copier, lane, on_gpu, flags | O_RDWR, random);
    check_random_writes(copier, lane, anywhere, flags | O_RDWR, random);
    check_random_writes(copier, lane, anywhere, flags | O_WRONLY, random);
  });
  check_random_writes(Copier(), lane, managed, flags | O_RDWR, random);
  for (const Mirror &memory : anywhere) CHECK(memory.is_true());
}

constexpr int every_mode[] = {O_RDWR, O_WRONLY, O_RDWR | O_DIRECT, O_WRONLY | O_DIRECT};

} // namespace

TEST(random_ranges_of_files_are_written_from_any_memory_and_nothing_else, CUDA) { check_every_copier(0); }

TEST(random_ranges_of_direct_files_are_written_from_any_memory_and_nothing_else, CUDA) { check_every_copier(O_DIRECT); }

// A write of this size may go through a mapping of the file.
TEST(a_long_write_keeps_the_bytes_around_it_and_leaves_no_mapping, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = 8 * MiB; });
  const Lane lane;
  const Mirror gpu(lane, Memory::gpu, 9 * MiB), host(lane, Memory::pageable, 9 * MiB);
  for (int flags : {O_RDWR, O_WRONLY | O_DIRECT}) {
    Target file(3 * MiB + 1, flags);
    const FileList list = {file.expect(gpu, 1, 9 * MiB - 1, 4097), file.expect(host, 3, 8 * MiB + 1, 9 * MiB + 5000)};
    OK(copy_files(pinned_write_files, copier, list, lane));
    CHECK(file.is_true());
  }
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) CHECK(line.find("/file-") == line.npos);
}

TEST(a_long_write_does_without_the_calls_that_a_mapping_needs, SIM) {
  const Copier copier;
  const Lane lane;
  const Mirror gpu(lane, Memory::gpu, 16 * MiB + 1);
  for (const char *call : {"mmap", "fallocate", "process_vm_readv"}) {
    in_case(std::string(call) + " failing");
    Target file(0, O_RDWR);
    const FileList list = {file.expect(gpu, 0, 16 * MiB + 1, 0)};
    os::fail(call, sim::for_good);
    OK(copy_files(pinned_write_files, copier, list, lane));
    if (os::heal() == 0) skip("files of this file system are not written through a mapping");
    CHECK(file.is_true());
  }
}

TEST(a_file_that_is_emptied_during_a_long_write_raises_no_signal, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = 4 * MiB; });
  const Lane lane;
  const Mirror gpu(lane, Memory::gpu, 16 * MiB + 1);
  Target file(0, O_RDWR);
  bool was_emptied = false;
  auto empty_once = [&](uint64_t done, uint64_t) {
    return done == 0 || std::exchange(was_emptied, true) || ftruncate(file.fd, 0) == 0;
  };
  OK(copy_files(pinned_write_files, copier, {file.expect(gpu, 0, 16 * MiB + 1, 0)}, lane, {0, empty_once}));
  const Bytes written = contents_of(file.fd);
  CHECK(was_emptied && written.size() == file.expected.size());
  CHECK(std::equal(written.begin() + 8 * MiB, written.end(), file.expected.begin() + 8 * MiB));
}

TEST(only_a_write_that_drops_the_cache_waits_for_the_disk, CUDA) {
  os::on("fdatasync", [](long *) { return os::refuse(EIO); });
  const Copier copier;
  const Lane lane;
  const Mirror gpu(lane, Memory::gpu, MiB);
  Target file(0, O_RDWR);
  const FileList list = {file.expect(gpu, 0, MiB, 0)};
  OK(copy_files(pinned_write_files, copier, list, lane));
  REFUSED(copy_files(pinned_write_files, copier, list, lane, {PINNED_DROP_CACHE}), IO, "Input/output error");
}

TEST(a_write_at_any_edge_of_a_disk_block_grows_the_file_to_exactly_its_end, CUDA) {
  const Copier copier;
  const Lane lane;
  const Mirror gpu(lane, Memory::gpu, MiB);
  for (int flags : every_mode)
    for (size_t offset : {0, 4095, 4096, 5001, 12288})
      for (size_t bytes : {1, 905, 4096, 8193}) {
        in_case(std::to_string(bytes) + " bytes at " + std::to_string(offset) + ", flags " + std::to_string(flags));
        Target file(5000, flags);
        // An empty entry does not grow the file.
        OK(copy_files(pinned_write_files, copier, {file.expect(gpu, 0, bytes, offset), file.expect(gpu, 0, 0, MiB)},
                      lane));
        CHECK(file.is_true());
      }
}

TEST(a_write_past_four_gibibytes_leaves_a_hole, CUDA) {
  const Copier copier;
  const Lane lane;
  const Mirror gpu(lane, Memory::gpu, 10'000);
  for (int flags : {O_RDWR, O_RDWR | O_DIRECT}) {
    const int fd = file_of({}, flags);
    OK(copy_files(pinned_write_files, copier, {{gpu.base, 10'000, 5 * GiB + 1, fd, 0}, {gpu.base, 1, 0, fd, 0}}, lane));
    Bytes back(10'000);
    struct stat status;
    CHECK(pread(reopen(fd, O_RDONLY), back.data(), 10'000, 5 * GiB + 1) == 10'000 && back == gpu.expected);
    CHECK(fstat(fd, &status) == 0 && size_t(status.st_size) == 5 * GiB + 10'001 && status.st_blocks < 100'000);
  }
}

TEST(neighbours_in_a_file_are_written_by_few_system_calls_and_driver_calls, CUDA) {
  const Copier copier;
  const Lane lane;
  const size_t count = 2000, bytes = 2001, pitch = 2048;
  std::mt19937 random(20);
  for (Memory kind : {Memory::gpu, Memory::pageable}) {
    const Mirror memory(lane, kind, count * pitch);
    for (int flags : {O_WRONLY, O_RDWR | O_DIRECT}) {
      Target file(0, flags);
      FileList list;
      for (size_t i = 0; i < count; i++) list.push_back(file.expect(memory, i * pitch, bytes, i * bytes));
      std::shuffle(list.begin(), list.end(), random);
      const uint64_t calls = copy_calls();
      CHECK_LE(io_during("syscw", [&] { OK(copy_files(pinned_write_files, copier, list, lane)); }), count / 20);
      CHECK_LE(copy_calls() - calls, count / 20);
      CHECK(file.is_true());
    }
  }
}

TEST(a_write_takes_what_the_stream_has_yet_to_put_in_its_memory, CUDA) {
  const Copier copier;
  Lane lane;
  const Mirror later(lane, Memory::gpu, MiB), on_host(lane, Memory::pinned, MiB);
  for (Memory kind : {Memory::gpu, Memory::managed, Memory::pinned, Memory::mixed}) {
    in_case("memory of kind " + std::to_string(int(kind)));
    Mirror memory(lane, kind, MiB);
    // In mixed memory, this range is pinned by the program.
    const size_t at = 700 * KiB, bytes = 100 * KiB;
    const Mirror &source = kind == Memory::gpu ? on_host : later;
    const pinned_copy_t pending = {memory.base + at, source.base, bytes};
    std::memcpy(&memory.expected[at], source.expected.data(), bytes);
    Target file(0, O_RDWR);
    lane.hold_up();
    const ResumeSoon resume(lane);
    OK(pinned_copy_batch(copier, &pending, 1, lane));
    OK(copy_files(pinned_write_files, copier, {file.expect(memory, 0, MiB, 0)}, lane));
    CHECK(resume.happened() && file.is_true());
  }
}

TEST(threads_write_unaligned_neighbours_of_one_file_at_once, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = 4 * MiB; });
  constexpr size_t threads = 4, rounds = 12, size = threads * rounds * 9001;
  const std::vector<Lane> lanes(threads);
  const Mirror gpu(lanes[0], Memory::gpu, size);
  for (int flags : {O_RDWR, O_RDWR | O_DIRECT, O_WRONLY | O_DIRECT})
    // The neighbours share a disk block at each end, or lie in the same one.
    for (size_t bytes : {301, 9001}) {
      in_case(std::to_string(bytes) + " bytes each, flags " + std::to_string(flags));
      Target file(0, flags);
      FileList list;
      for (size_t i = 0; i < threads * rounds; i++) list.push_back(file.expect(gpu, i * bytes, bytes, i * bytes));
      on_threads(threads, [&](int thread) {
        for (size_t i = thread; i < list.size(); i += threads)
          OK(copy_files(pinned_write_files, copier, {list[i]}, lanes[thread]));
      });
      CHECK(file.is_true());
    }
}

TEST(writes_that_overlap_in_one_file_are_refused, CUDA) {
  const Copier copier;
  const Lane lane;
  const Mirror gpu(lane, Memory::gpu, MiB);
  Target file(100, O_RDWR), other(100, O_RDWR);
  FileList list = file_entries(gpu.base, file.fd, 50, KiB);
  // The second descriptor is of the same file.
  for (int fd : {file.fd, reopen(file.fd, O_WRONLY)})
    for (auto [offset, bytes] : {std::pair<size_t, size_t>{7 * KiB, KiB}, {7 * KiB + 5, 1}, {8 * KiB - 1, 1}}) {
      list[33] = {gpu.base, bytes, offset, fd, 0};
      REFUSED(copy_files(pinned_write_files, copier, list, lane), INVALID_ARGUMENT, "overlap");
      CHECK(std::strstr(pinned_last_error(), "copies[33]") && std::strstr(pinned_last_error(), "copies[7]"));
    }
  CHECK(file.is_true() && copier.stats().written_file_bytes == 0);
  OK(copy_files(pinned_write_files, copier,
                {file.expect(gpu, 0, KiB, 0), other.expect(gpu, 0, KiB, 0), file.expect(gpu, 0, 0, 5)}, lane));
  CHECK(file.is_true() && other.is_true());
}

TEST(a_write_past_the_limit_on_file_sizes_is_refused_and_raises_no_signal, CUDA) {
  const Copier copier;
  const Lane lane;
  const Mirror gpu(lane, Memory::gpu, MiB);
  const rlimit limit = {100'001, 100'001};
  CHECK(setrlimit(RLIMIT_FSIZE, &limit) == 0);
  for (int flags : every_mode) {
    Target file(100, flags);
    REFUSED(copy_files(pinned_write_files, copier, file_entries(gpu.base, file.fd, 2, 50'001), lane), IO, "copies[1]");
    CHECK(std::strstr(pinned_last_error(), "File too large") && file.is_true());
    OK(copy_files(pinned_write_files, copier, {file.expect(gpu, 0, 100'000, 1)}, lane));
    CHECK(file.is_true());
  }
}

TEST(a_full_disk_names_the_entry_and_the_offset_and_leaks_nothing, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = MiB; });
  const Lane lane;
  for (Memory kind : {Memory::gpu, Memory::pageable})
    for (int flags : {O_WRONLY, O_RDWR}) {
      const int full = open("/dev/full", flags);
      if (full < 0) skip("there is no /dev/full");
      const Mirror memory(lane, kind, 3 * MiB);
      const Target file(0, flags);
      FileList list = file_entries(memory.base, file.fd, 30, 100 * KiB);
      list[20].fd = full, list[20].offset = 12345;
      REFUSED(copy_files(pinned_write_files, copier, list, lane), IO, "copies[20]");
      CHECK(std::strstr(pinned_last_error(), "offset 12345") && std::strstr(pinned_last_error(), "No space left"));
      const Account account = last_account();
      CHECK(account.total == 3000 * KiB && account.done <= 2900 * KiB && account.complete_entries <= 20);
      const size_t complete = account.complete_entries * 100 * KiB;
      const Bytes written = contents_of(file.fd);
      CHECK(complete <= account.done && complete <= written.size());
      CHECK(std::equal(written.begin(), written.begin() + complete, memory.expected.begin()));
      CU(StreamSynchronize(lane.stream));
      CHECK_EQ(copier.stats().staging_in_use_bytes, 0);
    }
}

TEST(a_synchronous_descriptor_gets_every_byte_by_a_write, CUDA) {
  // A mapping would ignore the flag, and leave the bytes in the page cache.
  static std::atomic<size_t> written;
  os::on("pwrite", [](long *with) -> std::optional<long> { return written += with[2], with[2]; });
  const Copier copier;
  const Lane lane(20 * MiB);
  for (int flag : {O_DSYNC, O_SYNC}) {
    written = 0;
    OK(copy_files(pinned_write_files, copier, {{on_gpu(lane), 20 * MiB, 0, file_of({}, O_RDWR | flag), 0}}, lane));
    CHECK_EQ(written, 20 * MiB);
  }
}
