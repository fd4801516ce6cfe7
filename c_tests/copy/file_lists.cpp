// What pinned_read_files and pinned_write_files have in common: refusals, progress, cancelling, and the page cache.
#include "support/files.hpp"
#include "support/mirror.hpp"

#include <sys/mman.h>
#include <sys/socket.h>

namespace {

// A list that moves all of a memory from or to a file of its size, in equal entries.
struct Job {
  Job(FileCall call, const Lane &lane, Memory kind, size_t count, size_t bytes, int flags = O_RDWR)
      : call(call), lane(lane), memory(lane, kind, count * bytes), contents(pattern_of(count * bytes, 1)),
        fd(file_of(contents, flags)), list(file_entries(memory.base, fd, count, bytes)),
        is_on_gpu(kind == Memory::gpu) {
    in_case(std::string(is_read() ? "a read to" : "a write from") + " memory of kind " + std::to_string(int(kind)));
  }
  ~Job() { close(fd); }

  bool is_read() const { return call == pinned_read_files; }
  pinned_status_t run(const Copier &copier, const FileOptions &options = {}) const {
    return copy_files(call, copier, list, lane, options);
  }
  bool is_untouched() const { return memory.is_true() && contents_of(fd) == contents; }

  // Tells for each entry whether all of it has arrived.
  std::vector<bool> arrivals() const {
    const Bytes now = !is_read()  ? contents_of(fd)
                      : is_on_gpu ? read_gpu(lane, memory.base, contents.size())
                                  : Bytes(memory.base, memory.base + contents.size());
    const Bytes &source = is_read() ? contents : memory.expected;
    std::vector<bool> arrived;
    for (const pinned_file_copy_t &entry : list)
      arrived.push_back(std::memcmp(&now[entry.offset], &source[entry.offset], entry.size) == 0);
    return arrived;
  }
  bool is_complete() const { return arrivals() == std::vector<bool>(list.size(), true); }

  // The last error claims no more than has happened, and the call has kept no staging.
  Account check_account(const Copier &copier) const {
    const Account account = last_account();
    const std::vector<bool> arrived = arrivals();
    CHECK(account.total == contents.size() && account.done < account.total);
    CHECK_LE(account.complete_entries, std::find(arrived.begin(), arrived.end(), false) - arrived.begin());
    CHECK_LE(account.complete_entries * list[0].size, account.done);
    CU(StreamSynchronize(lane.stream));
    CHECK_EQ(copier.stats().staging_in_use_bytes, 0);
    return account;
  }

  const FileCall call;
  const Lane &lane;
  const Mirror memory;
  const Bytes contents;
  const int fd;
  FileList list;
  const bool is_on_gpu;
};

void each_way(const std::function<void(FileCall, Memory)> &body) {
  for (FileCall call : {pinned_read_files, pinned_write_files})
    for (Memory kind : {Memory::gpu, Memory::pageable}) body(call, kind);
}

size_t cached_pages(int fd, size_t size) {
  const int plain = reopen(fd, O_RDONLY);
  void *mapping = mmap(nullptr, size, PROT_READ, MAP_SHARED, plain, 0);
  std::vector<unsigned char> pages((size + getpagesize() - 1) / getpagesize());
  CHECK(mapping != MAP_FAILED && mincore(mapping, size, pages.data()) == 0);
  munmap(mapping, size), close(plain);
  return std::count_if(pages.begin(), pages.end(), [](unsigned char page) { return page & 1; });
}

void evict(int fd, size_t size) {
  CHECK(fdatasync(fd) == 0 && posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED) == 0);
  if (cached_pages(fd, size) > 0) skip("this file system keeps its files in memory");
}

} // namespace

TEST(one_bad_entry_refuses_the_whole_list_of_files, CUDA) {
  const Copier copier;
  const Lane lane;
  const Pool pool;
  char *block = pool.acquire(MiB), *freed = allocate(KiB), *holed = map_untouched(MiB);
  OK(pinned_free(freed));
  munmap(holed + MiB / 2, getpagesize());
  int pipe_ends[2], sockets[2];
  CHECK(pipe(pipe_ends) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
  each_way([&](FileCall call, Memory kind) {
    Job job(call, lane, kind, 50, KiB);
    const pinned_file_copy_t good = job.list[33];
    int reports = 0;
    auto run_with = [&](const pinned_file_copy_t &bad) {
      job.list[33] = bad;
      const pinned_status_t status = job.run(copier, {0, [&](uint64_t, uint64_t) { return ++reports; }});
      CHECK(status == PINNED_OK || std::strstr(pinned_last_error(), "copies[33]"));
      return status;
    };
    auto with_memory = [&](void *memory) { return run_with({memory, KiB, good.offset, good.fd, 0}); };
    auto with_file = [&](int fd) { return run_with({good.memory, KiB, good.offset, fd, 0}); };
    REFUSED(with_memory(nullptr), INVALID_ARGUMENT, "NULL");
    REFUSED(with_memory(holed + MiB / 2 - KiB + 1), INVALID_ARGUMENT, "not mapped");
    REFUSED(with_memory(on_gpu(lane) + MiB - KiB + 1), INVALID_ARGUMENT, "run past");
    REFUSED(with_memory(block + MiB - KiB + 1), INVALID_ARGUMENT, "run past");
    REFUSED(with_memory(reinterpret_cast<void *>(UINTPTR_MAX - 5)), INVALID_ARGUMENT, "end of memory");
    REFUSED(with_memory(freed), UNKNOWN_POINTER, "may have been released");
    REFUSED(run_with({good.memory, KiB, good.offset, good.fd, 1}), INVALID_ARGUMENT, "reserved");
    for (uint64_t offset : {UINT64_MAX, uint64_t{INT64_MAX} - 5})
      REFUSED(run_with({good.memory, KiB, offset, good.fd, 0}), INVALID_ARGUMENT, "no file is that long");
    for (int fd : {-1, INT32_MAX}) REFUSED(with_file(fd), INVALID_ARGUMENT, "Bad file descriptor");
    REFUSED(with_file(reopen(job.fd, job.is_read() ? O_WRONLY : O_RDONLY)), INVALID_ARGUMENT, "only");
    REFUSED(with_file(reopen(job.fd, O_PATH)), INVALID_ARGUMENT, "");
    for (int fd : {pipe_ends[!job.is_read()], sockets[0]}) REFUSED(with_file(fd), IO, "");
    if (job.is_read())
      REFUSED(with_file(open(".", O_RDONLY)), IO, "directory");
    else
      REFUSED(with_file(reopen(job.fd, O_RDWR | O_APPEND)), INVALID_ARGUMENT, "O_APPEND");
    CHECK(job.is_untouched() && reports == 0);
  });
  const pinned_copier_stats_t stats = copier.stats();
  CHECK_EQ(copier.bytes_copied() + stats.file_bytes + stats.written_file_bytes + stats.staging_in_use_bytes, 0);
  pool.release(block);
}

TEST(the_arguments_and_options_of_a_list_of_files_are_checked, CUDA) {
  const Copier copier;
  const Lane lane;
  for (FileCall call : {pinned_read_files, pinned_write_files}) {
    const Job job(call, lane, Memory::gpu, 2, KiB);
    auto run_with = [&](const Configure<pinned_file_options_t> &configure) {
      pinned_file_options_t options = PINNED_INIT(pinned_file_options_t);
      configure(options);
      return call(copier, job.list.data(), job.list.size(), &options, lane);
    };
    REFUSED(call(nullptr, job.list.data(), 2, nullptr, lane), INVALID_ARGUMENT, "copier is NULL");
    REFUSED(call(copier, nullptr, 2, nullptr, lane), INVALID_ARGUMENT, "copies is NULL");
    REFUSED(run_with([](auto &it) { it.struct_size = 0; }), INVALID_ARGUMENT, "struct_size");
    REFUSED(run_with([](auto &it) { it.flags = PINNED_ZERO; }), INVALID_ARGUMENT, "does not apply");
    REFUSED(run_with([](auto &it) { it.reserved = 1; }), INVALID_ARGUMENT, "reserved");
    OK(call(copier, nullptr, 0, nullptr, lane));
    const FileOptions no_progress = {0, [](uint64_t, uint64_t) -> bool { fail(__FILE__, __LINE__, "progress of 0"); }};
    OK(copy_files(call, copier, {{nullptr, 0, UINT64_MAX, -1, 0}}, lane, no_progress));
    CHECK(job.is_untouched());
    OK(run_with([](auto &) {}));
    CHECK(job.is_complete());
  }
  REFUSED(try_allocate(1, [](auto &it) { it.flags = PINNED_DROP_CACHE; }), INVALID_ARGUMENT, "does not apply");
}

TEST(a_capture_refuses_a_list_of_files_and_survives_one_on_another_stream, CUDA) {
  const Copier copier;
  const Lane captured, lane;
  each_way([&](FileCall call, Memory kind) {
    const Job refused(call, captured, kind, 10, KiB), beside(call, lane, kind, 10, 100 * KiB);
    cu::Handle executable = capture(captured, [&] {
      REFUSED(refused.run(copier), UNSUPPORTED, "graph");
      OK(beside.run(copier));
    });
    CU(GraphLaunch(executable, captured.stream));
    CHECK(refused.is_untouched() && beside.is_complete());
  });
}

TEST(progress_through_files_rises_from_nothing_to_the_total_on_the_calling_thread, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = MiB; });
  const Lane lane;
  each_way([&](FileCall call, Memory kind) {
    const Job job(call, lane, kind, 60, 100'001);
    std::vector<uint64_t> reports;
    auto note = [&, caller = std::this_thread::get_id()](uint64_t done, uint64_t total) {
      CHECK(std::this_thread::get_id() == caller && total == job.contents.size());
      CHECK(reports.empty() ? done == 0 && job.is_untouched() : done > reports.back());
      // The callback may call the library.
      copier.stats();
      return reports.push_back(done), true;
    };
    OK(job.run(copier, {0, note}));
    CHECK(reports.size() >= 2 && reports.back() == job.contents.size() && job.is_complete());
  });
}

TEST(a_list_of_files_that_is_cancelled_at_once_does_nothing, CUDA) {
  const Copier copier;
  const Lane lane;
  each_way([&](FileCall call, Memory kind) {
    Job job(call, lane, kind, 10, 100'001);
    // A write would grow the file.
    if (!job.is_read()) job.list.back().offset += MiB;
    REFUSED(job.run(copier, {0, [](uint64_t, uint64_t) { return false; }}), CANCELLED, "0 of 1000010 bytes were done");
    CHECK(job.is_untouched() && copier.stats().staging_in_use_bytes == 0);
  });
}

TEST(a_list_of_files_that_is_cancelled_midway_says_what_was_done_and_can_be_resumed, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = MiB, it.threads = 1; });
  const Lane lane;
  each_way([&](FileCall call, Memory kind) {
    Job job(call, lane, kind, 120, 100'001);
    uint64_t last = 0;
    auto cancel_soon = [&](uint64_t done, uint64_t) {
      CHECK_EQ(last, 0);
      return (last = done) == 0;
    };
    REFUSED(job.run(copier, {0, cancel_soon}), CANCELLED, "bytes were done");
    const Account account = job.check_account(copier);
    CHECK(last > 0 && last <= account.done && account.complete_entries > 0);
    OK(call(copier, &job.list[account.complete_entries], job.list.size() - account.complete_entries, nullptr, lane));
    CHECK(job.is_complete());
  });
}

TEST(a_file_that_is_cut_short_during_a_read_names_the_entry_and_the_offset, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = MiB; });
  const Lane lane;
  for (Memory kind : {Memory::gpu, Memory::pageable})
    for (int flags : {O_RDWR, O_RDWR | O_DIRECT}) {
      const Job job(pinned_read_files, lane, kind, 50, 100'000, flags);
      auto cut = [&](uint64_t, uint64_t) { return ftruncate(job.fd, 3'345'678) == 0; };
      REFUSED(job.run(copier, {0, cut}), IO, "copies[33]");
      CHECK(std::strstr(pinned_last_error(), "offset 3345678"));
      CHECK_LE(job.check_account(copier).done, 3'345'678);
    }
}

TEST(dropping_the_cache_leaves_no_page_of_the_ranges_behind, CUDA) {
  const Copier copier([](auto &it) { it.staging_bytes = 2 * MiB; });
  const Lane lane;
  each_way([&](FileCall call, Memory kind) {
    // The entries start and end inside pages. A direct write may use the page cache for its ends.
    for (int flags : {O_RDWR, O_RDWR | O_DIRECT}) {
      const Job job(call, lane, kind, 30, 100'001, flags);
      const size_t size = job.contents.size();
      evict(job.fd, size);
      if (flags == O_RDWR) {
        OK(job.run(copier));
        CHECK_LE(size / getpagesize() / 2, cached_pages(job.fd, size));
        OK(job.run(copier, {PINNED_DROP_CACHE}));
        CHECK_EQ(cached_pages(job.fd, size), 0);
      }
      OK(job.run(copier, {PINNED_DROP_CACHE}));
      CHECK_EQ(cached_pages(job.fd, size), 0);
      CHECK(job.is_complete());
    }
  });
}

TEST(dropping_the_cache_spares_what_lies_well_before_the_ranges, CUDA) {
  const Copier copier;
  const Lane lane;
  for (FileCall call : {pinned_read_files, pinned_write_files}) {
    Job job(call, lane, Memory::gpu, 2, 3 * MiB);
    evict(job.fd, 6 * MiB);
    CHECK(contents_of(job.fd) == job.contents);
    job.list = {job.list[1]};
    OK(job.run(copier, {PINNED_DROP_CACHE}));
    CHECK_EQ(cached_pages(job.fd, 2 * MiB), 2 * MiB / getpagesize());
    CHECK_EQ(cached_pages(job.fd, 6 * MiB), cached_pages(job.fd, 3 * MiB));
  }
}

TEST(a_list_of_files_goes_on_after_short_calls_and_says_where_one_fails, CUDA) {
  // Calls are interrupted or short all along, and from `bad` on they fail.
  static std::atomic<long> bad, calls;
  for (const char *call : {"pread", "pwrite"})
    os::on(call, [](long *with) -> std::optional<long> {
      if (++calls % 5 == 0) return os::refuse(EINTR);
      if (with[3] >= bad) return os::refuse(EIO);
      return with[2] = std::min({with[2], bad - with[3], 70'001L}), std::nullopt;
    });
  const Copier copier([](auto &it) { it.staging_bytes = MiB; });
  const Lane lane;
  each_way([&](FileCall call, Memory kind) {
    const Job job(call, lane, kind, 50, 100'000);
    bad = 3'345'678;
    REFUSED(job.run(copier), IO, "at offset 3345678: Input/output error");
    CHECK(std::strstr(pinned_last_error(), "copies[33]"));
    const Account account = job.check_account(copier);
    CHECK(account.done <= 3'345'678 && account.complete_entries > 0);
    bad = job.contents.size();
    OK(job.run(copier));
    CHECK(job.is_complete());
  });
}

TEST(an_address_that_is_neither_on_the_gpu_nor_readable_is_refused, CUDA) {
  const Copier copier;
  const Lane lane;
  const int fd = file_of(Bytes(MiB, 1), O_RDWR);
  // This is what a driver leaves at the address of freed GPU memory.
  void *inaccessible = mmap(nullptr, MiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (auto call : {pinned_read_files, pinned_write_files})
    for (size_t size : {4 * KiB, MiB})
      REFUSED(copy_files(call, copier, {{inaccessible, size, 0, fd, 0}}, lane), INVALID_ARGUMENT,
              "may have been freed");
  if (is_simulated()) return;
  cu::DevicePointer freed = 0;
  CU(MemAlloc(&freed, 4 * MiB)), CU(MemFree(freed));
  CHECK(copy_files(pinned_read_files, copier, {{reinterpret_cast<void *>(freed), 4 * KiB, 0, fd, 0}}, lane) !=
        PINNED_OK);
}

TEST(a_progress_callback_that_sets_another_context_does_not_move_the_copies_to_its_stream, CUDA) {
  const Copier copier;
  cu::Handle own = nullptr, other = nullptr, current = nullptr;
  CU(CtxGetCurrent(&own)), CU(CtxCreate(&other, 0, 0)), CU(CtxSetCurrent(own));
  Lane lane(MiB, nullptr, true);
  const int fd = file_of(pattern_of(MiB, 1));
  char *zeroes = allocate(MiB, PINNED_ZERO);
  lane.hold_up(), lane.upload(zeroes, MiB);
  OK(copy_files(pinned_read_files, copier, {{on_gpu(lane), MiB, 0, fd, 0}}, lane,
                {0, [&](uint64_t, uint64_t) { return CU(CtxSetCurrent(other)), true; }}));
  CU(CtxGetCurrent(&current));
  lane.resume();
  CHECK(current == own && lane.received(MiB, 1));
}

TEST(a_capture_that_begins_during_a_call_ends_it, CUDA) {
  const Copier copier;
  const Lane lane;
  const auto begin_capture = [&](uint64_t, uint64_t) { return CU(StreamBeginCapture(lane.stream, 2)), true; };
  REFUSED(copy_files(pinned_write_files, copier, {{on_gpu(lane), MiB, 0, file_of({}, O_RDWR), 0}}, lane,
                     {0, begin_capture}),
          UNSUPPORTED, "began during the call");
  cu::Handle graph = nullptr;
  CU(StreamEndCapture(lane.stream, &graph)), CU(GraphDestroy(graph));
}
