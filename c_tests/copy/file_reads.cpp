// pinned_read_files. What it has in common with pinned_write_files is in file_lists.cpp.
#include "support/files.hpp"
#include "support/mirror.hpp"

#include <utility>

#include <sys/mman.h>

namespace {

struct Source {
  Source(size_t size, int flags) : contents(pattern_of(size, size)), fd(file_of(contents, flags)) {}
  Bytes contents;
  int fd;
};

// Covers the memories with reads that follow one another in a file, leave a gap, or start anywhere and so may overlap.
FileList random_reads(std::vector<Mirror> &memories, const std::vector<Source> &files, std::mt19937 &random) {
  FileList list;
  const Source *file = &files[0];
  std::vector<size_t> used(memories.size());
  for (size_t offset = 0, which = 0;;) {
    if (random() % 3 == 0) which = random() % memories.size();
    if (random() % 8 == 0) file = &files[random() % files.size()], offset = random();
    size_t bytes = random_size(random, 640 * KiB) - 1, &at = used[which];
    offset = (offset + (random() % 4 ? 0 : random_size(random, 20 * KiB))) % file->contents.size();
    at += random() % 2 * (random() % 70);
    // A direct read can go straight to memory if everything is aligned.
    if (random() % 6 == 0) offset -= offset % (4 * KiB), bytes -= bytes % (4 * KiB), at += -at % (4 * KiB);
    bytes = std::min(bytes, file->contents.size() - offset);
    Mirror &memory = memories[which];
    if (at + bytes >= memory.expected.size()) return list;
    list.push_back({memory.base + at, bytes, offset, file->fd, 0});
    std::memcpy(&memory.expected[at], &file->contents[offset], bytes);
    at += bytes, offset += bytes;
  }
}

void check_random_reads(const Copier &copier, const Lane &lane, std::vector<Mirror> &memories,
                        const std::vector<Source> &files, std::mt19937 &random) {
  for (bool is_shuffled : {false, true}) {
    for (Mirror &memory : memories) memory.refill(random());
    FileList list = random_reads(memories, files, random);
    if (is_shuffled) std::shuffle(list.begin(), list.end(), random);
    uint64_t total = copier.stats().file_bytes;
    for (const pinned_file_copy_t &entry : list) total += entry.size;
    OK(copy_files(pinned_read_files, copier, list, lane));
    for (const Mirror &memory : memories) CHECK(memory.is_true());
    CHECK_EQ(copier.stats().file_bytes, total);
  }
}

void check_every_copier(int flags) {
  CHECK(cu::use_gpu());
  const Lane lane;
  const std::vector<Source> files = {{3 * MiB + 1234, flags}, {MiB, flags}, {777, flags}, {2 * MiB + 1, O_RDWR}};
  std::vector<Mirror> on_gpu = {{lane, Memory::gpu, 4 * MiB}}, anywhere;
  for (Memory kind : {Memory::gpu, Memory::pinned, Memory::pageable, Memory::mixed})
    anywhere.emplace_back(lane, kind, 2 * MiB);
  CHECK_EQ(lseek(files[0].fd, 5, SEEK_SET), 5);
  const int status = fcntl(files[0].fd, F_GETFL);
  std::mt19937 random(flags);
  with_each_copier([&](const Copier &copier) {
    check_random_reads(copier, lane, on_gpu, files, random);
    check_random_reads(copier, lane, anywhere, files, random);
  });
  std::vector<Mirror> managed = {{lane, Memory::managed, 2 * MiB}};
  check_random_reads(Copier(), lane, managed, files, random);
  CHECK(lseek(files[0].fd, 0, SEEK_CUR) == 5 && fcntl(files[0].fd, F_GETFL) == status);
}

} // namespace

TEST(random_ranges_of_files_are_read_into_any_memory, CUDA) { check_every_copier(O_RDONLY); }

TEST(random_ranges_of_direct_files_are_read_into_any_memory, CUDA) { check_every_copier(O_RDONLY | O_DIRECT); }

TEST(one_range_of_a_file_can_be_read_into_many_places, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = MiB; });
  const Lane lane;
  Mirror memories[] = {{lane, Memory::gpu, 4 * MiB}, {lane, Memory::pageable, 4 * MiB}};
  for (int flags : {O_RDONLY, O_RDONLY | O_DIRECT}) {
    const Source file(2 * MiB + flags, flags);
    FileList list;
    for (Mirror &memory : memories) {
      // The long ranges are the same, and hold the short ones.
      size_t at = 0;
      for (auto [offset, bytes] :
           {std::pair<size_t, size_t>{3, 1500 * KiB}, {3, 1500 * KiB}, {3, 1}, {900 * KiB, 10}, {MiB, 700 * KiB}}) {
        list.push_back({memory.base + at, bytes, offset, file.fd, 0});
        std::memcpy(&memory.expected[at], &file.contents[offset], bytes);
        at += bytes + 1;
      }
    }
    OK(copy_files(pinned_read_files, copier, list, lane));
    CHECK(memories[0].is_true() && memories[1].is_true());
  }
}

TEST(a_checkpoint_of_small_tensors_takes_few_system_calls_and_driver_calls, CUDA) {
  const Copier copier;
  const Lane lane;
  const size_t count = 1000, bytes = 2001, gap = 47, span = count * (bytes + gap);
  std::mt19937 random(19);
  for (int flags : {O_RDONLY, O_RDONLY | O_DIRECT})
    for (Memory kind : {Memory::gpu, Memory::pageable}) {
      const Source files[] = {{count * bytes, flags}, {count * bytes + 1, flags}};
      Mirror memory(lane, kind, 2 * span);
      FileList list;
      for (size_t shard : {0, 1})
        for (const pinned_file_copy_t &entry :
             file_entries(memory.base + shard * span, files[shard].fd, count, bytes, gap)) {
          list.push_back(entry);
          std::memcpy(&memory.expected[static_cast<char *>(entry.memory) - memory.base],
                      &files[shard].contents[entry.offset], bytes);
        }
      std::shuffle(list.begin(), list.end(), random);
      const uint64_t calls = copy_calls();
      CHECK_LE(io_during("syscr", [&] { OK(copy_files(pinned_read_files, copier, list, lane)); }), list.size() / 20);
      CHECK_LE(copy_calls() - calls, list.size() / 20);
      CHECK(memory.is_true());
    }
}

TEST(the_bytes_between_distant_entries_are_not_read, CUDA) {
  const Copier copier;
  const Lane lane;
  const int fd = file_of({}, O_RDWR);
  CHECK(ftruncate(fd, 6 * GiB) == 0 && pwrite(fd, "far", 3, 5 * GiB) == 3);
  FileList list = file_entries(on_gpu(lane), fd, 11, 100);
  for (size_t i = 0; i < list.size(); i++) list[i].offset = i * 512 * MiB;
  CHECK_LE(io_during("rchar", [&] { OK(copy_files(pinned_read_files, copier, list, lane)); }), MiB);
  Bytes expected(1100);
  std::memcpy(&expected[1000], "far", 3);
  CHECK(read_gpu(lane, on_gpu(lane), 1100) == expected);
}

TEST(a_read_to_the_gpu_consumes_its_files_and_keeps_its_device_buffers, CUDA) {
  const Copier copier;
  Lane lane;
  const Source file(MiB, O_RDWR);
  char *kept = device_alloc(MiB), *freed = device_alloc(KiB);
  FileList list = file_entries(kept, file.fd, 256, 4 * KiB);
  list.push_back({freed, KiB, 5, file.fd, 0});
  lane.hold_up();
  OK(copy_files(pinned_read_files, copier, list, lane));
  std::fill(list.begin(), list.end(), pinned_file_copy_t{});
  CHECK(ftruncate(file.fd, 0) == 0 && close(file.fd) == 0);
  OK(pinned_device_free(freed));
  CHECK(lane.is_busy() && device_stats().pending_bytes == KiB && copier.stats().staging_in_use_bytes >= MiB);
  lane.finish();
  CHECK(read_gpu(lane, kept, MiB) == file.contents);
  CHECK_EQ(device_stats().pending_bytes + copier.stats().staging_in_use_bytes, 0);
}

TEST(a_read_to_the_host_waits_for_the_stream_and_has_filled_its_memory, CUDA) {
  const Copier copier;
  Lane lane;
  const Source file(MiB, O_RDONLY);
  for (Memory kind : {Memory::pinned, Memory::managed}) {
    Mirror memory(lane, kind, MiB);
    const Bytes before = std::exchange(memory.expected, file.contents);
    lane.hold_up();
    const ResumeSoon resume(lane);
    OK(pinned_upload(copier, on_gpu(lane), memory.base, MiB, lane));
    OK(copy_files(pinned_read_files, copier, file_entries(memory.base, file.fd, 4, MiB / 4), lane));
    // Managed memory may count as the GPU's, and then is filled in the stream's order.
    CHECK(kind == Memory::managed ? memory.is_true() : resume.happened() && memory.is_true_already());
    CHECK(read_gpu(lane, on_gpu(lane), MiB) == before);
  }
}

TEST(a_read_to_the_gpu_follows_what_the_stream_has_queued, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = MiB; });
  Lane lane(3 * MiB);
  const Source file(3 * MiB, O_RDONLY);
  char *earlier = allocate(3 * MiB);
  write_gpu(lane, pattern_of(3 * MiB, 1));
  lane.hold_up();
  OK(pinned_download(copier, earlier, on_gpu(lane), 3 * MiB, lane));
  const ResumeSoon resume(lane);
  OK(copy_files(pinned_read_files, copier, file_entries(on_gpu(lane), file.fd, 48, 64 * KiB), lane));
  CHECK(read_gpu(lane, on_gpu(lane), 3 * MiB) == file.contents && holds(earlier, 3 * MiB, 1));
}

TEST(a_file_that_is_too_short_refuses_the_whole_read, CUDA) {
  const Copier copier;
  const Lane lane;
  const Source file(50 * KiB, O_RDONLY);
  for (Memory kind : {Memory::gpu, Memory::pageable}) {
    const Mirror memory(lane, kind, MiB);
    FileList list = file_entries(memory.base, file.fd, 50, KiB);
    for (uint64_t offset : {49 * KiB + 1, 50 * KiB, 5 * GiB}) {
      list[33].offset = offset;
      REFUSED(copy_files(pinned_read_files, copier, list, lane), IO, "copies[33]");
      CHECK(std::strstr(pinned_last_error(), "ends at"));
    }
    list[33].offset = 0, list[33].fd = file_of({});
    REFUSED(copy_files(pinned_read_files, copier, list, lane), IO, "copies[33]");
    CHECK(memory.is_true() && copier.stats().file_bytes == 0);
  }
}

TEST(a_read_into_read_only_memory_names_its_entry_and_does_not_crash, CUDA) {
  const Copier copier;
  const Lane lane;
  const int fd = file_of(pattern_of(2 * MiB, 1));
  void *read_only = mmap(nullptr, 2 * MiB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // The first entry overlaps the bad one in the file.
  auto read = [&](size_t size) {
    return copy_files(pinned_read_files, copier, {{on_gpu(lane), 100, 0, fd, 0}, {read_only, size, 0, fd, 0}}, lane);
  };
  REFUSED(read(100), INVALID_ARGUMENT, "copies[1]: ");
  REFUSED(read(MiB + 100), IO, "copies[1]: reading failed at offset 0: Bad address");
}
