// Each driver call and each system call fails in turn, once and for good.
#include "support/files.hpp"
#include "support/layout.hpp"

#include <utility>

// The slowest checkers fail only some of the calls. It is odd, so that both error codes come up.
#ifndef SWEEP_STRIDE
#define SWEEP_STRIDE 1
#endif

namespace {

bool tally(pinned_status_t status, int &failures) {
  CHECK(status != PINNED_ERR_INTERNAL && (status == PINNED_OK || *pinned_last_error()));
  failures += status != PINNED_OK;
  return status == PINNED_OK;
}

// Makes every kind of call, carrying on after failures, and keeps its own count of what it has.
class Program {
public:
  explicit Program(cu::Stream stream)
      : stream_(stream), others_pinned_(is_simulated() ? sim::count("pinned_bytes") : 0) {}

  void run() {
    for (uint32_t backing : {PINNED_BACKING_AUTO, PINNED_BACKING_REGISTERED, PINNED_BACKING_HOST_ALLOC})
      if (has_cuda() || backing == PINNED_BACKING_AUTO) use_pool(backing);
    void *block = nullptr;
    if (took(pinned_alloc(32 * MiB, PINNED_ZERO, &block), block, 32 * MiB)) gave(pinned_free_sync(block), 32 * MiB);
    if (done(pinned_register(memory_.data(), memory_.size(), 0))) registered_ = true;
    if (registered_) done(pinned_record_use(memory_.data(), stream_));
    if (registered_ && done(pinned_unregister(memory_.data()))) registered_ = false;
    done(pinned_trim(0, nullptr));
  }

  // With the faults over, all that is left goes back.
  void clean_up() {
    check_counts();
    if (registered_) OK(pinned_unregister(memory_.data()));
    registered_ = false;
    OK(pinned_invalidate());
    OK(pinned_trim(0, nullptr));
    CHECK_EQ(process_stats().held_bytes, 0);
    check_counts();
    if (is_simulated()) CHECK_EQ(sim::count("reservations") + sim::count("creations"), 0);
  }

  int failures = 0;

private:
  void use_pool(uint32_t backing) {
    pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
    config.backing = backing, config.initial_bytes = 4 * MiB, config.max_bytes = 16 * MiB;
    pinned_pool_t *pool = nullptr;
    if (!done(pinned_pool_create(&config, &pool))) return CHECK(pool == nullptr);
    for (size_t size : {size_t{100}, 6 * MiB, 6 * MiB}) {
      void *block = nullptr;
      if (!took(pinned_pool_acquire(pool, size, &block), block, size)) continue;
      pinned_info_t info = PINNED_INIT(pinned_info_t);
      done(pinned_query(block, &info));
      if (size == 100 && done(pinned_record_use(block, stream_))) done(pinned_wait(block, PINNED_WAIT_FOREVER));
      gave(pinned_pool_release_after(pool, block, stream_), size);
    }
    done(pinned_pool_trim(pool, 0, nullptr));
    OK(pinned_pool_destroy(pool));
  }

  bool done(pinned_status_t status) { return tally(status, failures); }

  bool took(pinned_status_t status, void *&block, size_t size) {
    CHECK_EQ(block != nullptr, status == PINNED_OK);
    if (block) static_cast<char *>(block)[size - 1] = 1, requested_ += size;
    check_counts();
    return done(status);
  }

  void gave(pinned_status_t status, size_t size) {
    done(status);
    requested_ -= size;
  }

  void check_counts() const {
    const pinned_stats_t stats = process_stats();
    CHECK_EQ(stats.requested_bytes, requested_);
    CHECK_EQ(stats.registered_bytes, registered_ ? memory_.size() : 0);
    if (is_simulated() && sim::count("creations") == 0 && uses_cuda())
      CHECK_EQ(stats.held_bytes + stats.registered_bytes, sim::count("pinned_bytes") - others_pinned_);
  }

  // A driver that fails to start counts as none.
  static bool uses_cuda() { return sim::count("cuDeviceGetAttribute") + sim::count("cuMemHostRegister") > 0; }

  cu::Stream stream_;
  size_t others_pinned_, requested_ = 0;
  std::vector<char> memory_ = std::vector<char>(64 * KiB);
  bool registered_ = false;
};

// Makes every kind of copy. One that succeeds has the right bytes, and one that fails leaks nothing.
class Copies {
public:
  explicit Copies(cu::Stream) {}

  void run() {
    if (!start()) return;
    if (done(pinned_device_write(copier_, buffer_, 0, source_.data(), size, lane_))) read_back();
    if (done(pinned_upload_file(copier_, buffer_, file_, 0, size, lane_))) read_back();
    if (!done(pinned_alloc(size, PINNED_SHAREABLE, &block_))) return;
    fill(block_, size, 1);
    std::vector<pinned_copy_t> copies;
    for (size_t end = size, bytes = 1; end > 0; end -= bytes)
      bytes = std::min(end, bytes * 2),
      copies.push_back({buffer_ + end - bytes, static_cast<char *>(block_) + end - bytes, bytes});
    if (done(pinned_copy_batch(copier_, copies.data(), copies.size(), lane_))) read_back();
  }

  void clean_up() {
    lane_.finish();
    OK(pinned_free(block_)), OK(pinned_device_free(buffer_)), OK(pinned_invalidate());
    pinned_copier_stats_t stats = PINNED_INIT(pinned_copier_stats_t);
    if (copier_) OK(pinned_copier_stats(copier_, &stats));
    CHECK_EQ(stats.staging_in_use_bytes + stats.staging_quarantined_bytes, 0);
    OK(pinned_copier_destroy(copier_)), OK(pinned_trim(0, nullptr));
    if (buffer_) OK(pinned_device_trim(0, 0, nullptr));
    CHECK(sim::count("pinned_bytes") == others_pinned_ && sim::count("device_bytes") == others_on_gpu_);
    CHECK_EQ(process_stats().held_bytes, 0);
  }

  int failures = 0;

protected:
  bool done(pinned_status_t status) { return tally(status, failures); }

  // Makes the copier and the GPU's buffer.
  bool start() {
    others_pinned_ = sim::count("pinned_bytes"), others_on_gpu_ = sim::count("device_bytes");
    pinned_copier_config_t config = PINNED_INIT(pinned_copier_config_t);
    config.threads = 2, config.staging_bytes = MiB;
    pinned_device_buffer_t buffer = PINNED_INIT(pinned_device_buffer_t);
    if (!done(pinned_copier_create(&config, &copier_)) || !done(pinned_device_alloc(0, size, &buffer))) return false;
    buffer_ = static_cast<char *>(buffer.ptr);
    return true;
  }

  void read_back() {
    Bytes back(size);
    if (done(pinned_device_read(copier_, back.data(), buffer_, 0, size, lane_))) CHECK(back == source_);
  }

  static constexpr size_t size = 300 * KiB;
  Lane lane_;
  size_t others_pinned_ = 0, others_on_gpu_ = 0;
  Bytes source_ = pattern_of(size, 1);
  int file_ = file_of(source_);
  pinned_copier_t *copier_ = nullptr;
  char *buffer_ = nullptr;
  void *block_ = nullptr;
};

// Makes a layout, and moves blocks by ids on the host and on the GPU. The other programs cover the rest of a copier.
class Blocks {
public:
  explicit Blocks(cu::Stream) { write_gpu(lane_, on_gpu(lane_) + Cache::size, ids_.data(), 2 * sizeof(int64_t)); }

  void run() {
    in_use_ = process_stats().in_use_bytes;
    pinned_layout_t *layout = nullptr;
    if (!done(try_layout(copier_, Cache::planes_of(host_, on_gpu(lane_)), Cache::blocks, Cache::blocks, &layout)))
      return;
    const pinned_blocks_t on_host = blocks_at(ids_.data(), ids_.data(), 2);
    const pinned_blocks_t mixed = blocks_at(ids_.data(), on_gpu(lane_) + Cache::size, 2);
    uploaded_ = done(pinned_upload_blocks(layout, &mixed, lane_));
    if (uploaded_) done(pinned_download_blocks(layout, &on_host, lane_));
    done(pinned_layout_destroy(layout));
  }

  void clean_up() {
    lane_.finish();
    if (uploaded_) CHECK(holds(host_, Cache::size, 1) && read_gpu(lane_, on_gpu(lane_), 8) == pattern_of(8, 1));
    OK(pinned_free(host_));
    if (failures > 0) OK(pinned_invalidate());
    const pinned_copier_stats_t used = copier_.stats();
    CHECK_EQ(used.staging_in_use_bytes + used.staging_quarantined_bytes, 0);
    const pinned_stats_t stats = process_stats();
    CHECK(stats.in_use_bytes == in_use_ - Cache::size && stats.pending_bytes + stats.quarantined_bytes == 0);
  }

  int failures = 0;

private:
  bool done(pinned_status_t status) { return tally(status, failures); }

  static char *filled_block() {
    char *block = allocate(Cache::size);
    return fill(block, Cache::size, 1), block;
  }

  const Ids ids_ = {5, 0};
  const Copier copier_{[](auto &config) { config.threads = 1, config.staging_bytes = MiB; }};
  Lane lane_{2 * Cache::size};
  char *host_ = filled_block();
  uint64_t in_use_ = 0;
  bool uploaded_ = false;
};

// The same for rows, and for a list of files that is opened with `mode`.
template <int mode> class RowsAndFiles : public Copies {
public:
  using Copies::Copies;

  // The sweep of Copies fails the calls that make a copier, so here the faults begin after those.
  static inline std::function<void()> begin_faults;

  void run() {
    CHECK(start() && done(pinned_alloc(size, 0, &block_)));
    fill(block_, size, 1);
    if (begin_faults) std::exchange(begin_faults, nullptr)();
    // Each copy moves the left or the right half of every row.
    Bytes back(size);
    auto copy_half = [&](void *to, const void *from, size_t at) {
      char *dst = static_cast<char *>(to) + at;
      return done(pinned_copy_2d(copier_, dst, 2 * KiB, static_cast<const char *>(from) + at, 2 * KiB, KiB,
                                 size / 2 / KiB, lane_));
    };
    if (!copy_half(buffer_, block_, 0) || !copy_half(buffer_, source_.data(), KiB)) return;
    if (copy_half(back.data(), buffer_, 0)) CHECK(holds(back.data(), KiB, 1) && back[KiB] == 0);
    write_and_read();
  }

private:
  // Half of the file comes from the GPU, and each half goes back to the other kind of memory.
  void write_and_read() {
    const size_t half = size / 2 + 1;
    pinned_file_options_t options = PINNED_INIT(pinned_file_options_t);
    options.flags = mode & O_DIRECT ? PINNED_DROP_CACHE : 0;
    const pinned_file_copy_t writes[] = {{&source_[half], size - half, half, fd_, 0}, {buffer_, half, 0, fd_, 0}};
    if (!done(pinned_write_files(copier_, writes, 2, &options, lane_))) return;
    CHECK(contents_of(fd_) == source_);
    Bytes back(half);
    const pinned_file_copy_t reads[] = {{buffer_, size - half, half, fd_, 0}, {back.data(), half, 0, fd_, 0}};
    if (!done(pinned_read_files(copier_, reads, 2, &options, lane_))) return;
    CHECK(holds(back.data(), half, 1));
    if (done(pinned_download(copier_, back.data(), buffer_, KiB, lane_)))
      CHECK(std::memcmp(back.data(), &source_[half], KiB) == 0);
  }

  const int fd_ = file_of({}, mode);
};

// Each round is a process of its own, so that the calls of first use fail too.
template <class Work = Program>
void sweep(const std::function<void(uint64_t count, uint64_t skip)> &inject, uint64_t (*heal)(), uint64_t at_least) {
  for (uint64_t count : {uint64_t{1}, sim::for_good}) {
    uint64_t skip = 0;
    for (;; skip += SWEEP_STRIDE) {
      in_case("call " + std::to_string(skip) + (count == 1 ? " failing once" : " failing for good"));
      const Ending ending = in_child([&] {
        cu::Stream stream = nullptr;
        if (has_cuda()) CHECK(cu::use_gpu()), CU(StreamCreate(&stream, cu::non_blocking));
        Work faulty(stream), next(stream);
        inject(count, skip);
        faulty.run();
        if (heal() == 0) std::_Exit(faulty.failures == 0 ? 42 : 1);
        faulty.clean_up();
        next.run();
        void *probe = nullptr;
        if (pinned_alloc(1, PINNED_REQUIRE_CUDA, &probe) != PINNED_ERR_NO_DRIVER || !has_cuda())
          CHECK_EQ(next.failures, 0);
        OK(pinned_free(probe));
        next.clean_up();
      });
      if (ending.status == 42 << 8) break;
      if (ending.status != 0 || !ending.output.empty())
        fail(__FILE__, __LINE__, "status " + std::to_string(ending.status) + ": " + ending.output);
    }
    CHECK_LE(at_least, skip);
  }
}

} // namespace

TEST(every_driver_call_can_fail, SIMS) {
  sweep([](uint64_t count, uint64_t skip) { sim::fail("cu", skip % 2 ? cu::unknown : cu::out_of_memory, count, skip); },
        sim::heal, 200);
}

TEST(every_driver_call_of_a_copy_can_fail, SIM) {
  sweep<Copies>([](uint64_t count, uint64_t skip) { sim::fail("cu", cu::unknown, count, skip); }, sim::heal, 100);
}

TEST(every_system_call_of_a_copy_can_fail, SIM) {
  sweep<Copies>([](uint64_t count, uint64_t skip) { os::fail("", count, skip); }, os::heal, 20);
}

TEST(every_driver_call_of_a_layout_can_fail, SIM) {
  sweep<Blocks>([](uint64_t count, uint64_t skip) { sim::fail("cu", cu::unknown, count, skip); }, sim::heal, 40);
}

TEST(every_driver_call_of_rows_and_files_can_fail, SIM) {
  using Work = RowsAndFiles<O_RDWR>;
  auto inject = [](uint64_t count, uint64_t skip) {
    Work::begin_faults = [=] { sim::fail("cu", cu::unknown, count, skip); };
  };
  sweep<Work>(inject, sim::heal, 50);
}

TEST(every_system_call_of_rows_and_files_can_fail, SIM) {
  using Work = RowsAndFiles<O_RDWR | O_DIRECT>;
  // A skip has to come from this process.
  close(file_of({}, O_DIRECT));
  sweep<Work>([](uint64_t count, uint64_t skip) { Work::begin_faults = [=] { os::fail("", count, skip); }; }, os::heal,
              8);
}

TEST(every_system_call_can_fail_with_a_driver, SIM) {
  sweep([](uint64_t count, uint64_t skip) { os::fail("", count, skip); }, os::heal, 20);
}

TEST(every_system_call_can_fail_without_a_driver, NONE) {
  sweep([](uint64_t count, uint64_t skip) { os::fail("", count, skip); }, os::heal, 20);
}

TEST(caches_stay_reachable_where_membarrier_is_refused, ANY) {
  for (uint64_t allowed : {0, 1})
    passes_in_child([&] {
      // The one call that may be allowed is the registration. It succeeds even where the kernel lacks membarrier.
      os::on("membarrier", [](long *) { return std::optional<long>(0); });
      os::fail("membarrier", sim::for_good, allowed);
      Pool pool([](auto &config) { config.block_size = KiB, config.max_blocks = 3; });
      on_threads(3, [&](int) {
        for (int i = 0; i < 20000; i++) pool.release(pool.acquire(1)), i % 1000 ? void() : void(pool.stats());
      });
      CHECK_EQ(pool.stats().hits + pool.stats().misses, 60000);
      pool.release(pool.acquire(1));
      on_threads(1, [&](int) {
        void *all[] = {pool.acquire(1), pool.acquire(1), pool.acquire(1)};
        for (void *block : all) pool.release(block);
      });
      CHECK_LE(1, os::heal());
    });
}
