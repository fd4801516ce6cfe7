// One thread of the soak. In each step it sends blocks to the GPU, gives each up while its copy is still queued, and
// then reads everything back. Whoever gets a block fills it at once, so one that is reused early shows as wrong bytes.
#include "soak.hpp"
#include "support/graph_calls.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>
#include <vector>

namespace cu {
CU_DECLARE(EventQuery, , Handle)
CU_DECLARE(MemsetD8Async, , DevicePointer, unsigned char, size_t, Stream)
constexpr unsigned without_timing = 2;
} // namespace cu

namespace {

// The GPU's buffer starts with what a graph writes.
constexpr size_t buffer_bytes = 4 * MiB, graph_bytes = 64 * KiB;

// Lets this thread's own driver calls run beside another's global capture. The library's calls get no such help.
class Relaxed {
public:
  Relaxed() { CU(ThreadExchangeStreamCaptureMode(&mode_)); }
  ~Relaxed() { CU(ThreadExchangeStreamCaptureMode(&mode_)); }

private:
  int mode_ = cu::relaxed_mode;
};

// Bytes on their way to `offset` of the GPU's buffer.
struct Parcel {
  size_t offset, size;
  uint64_t seed;
  const char *source, *way = "";

  uint64_t word(size_t at) const { return seed + at * 0x9E3779B97F4A7C15; }

  void fill(char *memory) const {
    size_t at = 0;
    for (uint64_t next; next = word(at), at + 8 <= size; at += 8) std::memcpy(memory + at, &next, 8);
    const uint64_t last = word(at);
    std::memcpy(memory + at, &last, size - at);
  }

  void check(const char *buffer) const {
    for (size_t at = 0; at < size; at += 8) {
      const uint64_t wanted = word(at);
      const char *found = buffer + offset + at;
      if (at + 8 <= size ? std::memcmp(found, &wanted, 8) : std::memcmp(found, &wanted, size - at))
        fail("the GPU got wrong bytes at " + std::to_string(at) + " of " + std::to_string(size) + ", from " + source +
             " by " + way);
    }
  }
};

class Worker {
public:
  Worker(Soak &soak, size_t index)
      : soak_(soak), random_(index), lane_(soak.lanes[index % stream_count]),
        neighbour_(soak.lanes[(index + 1) % stream_count]), pageable_(buffer_bytes) {
    DRIVER(MemAlloc(&buffer_, buffer_bytes));
    DRIVER(MemHostAlloc(reinterpret_cast<void **>(&mirror_), buffer_bytes, 0));
    DRIVER(EventCreate(&event_, cu::without_timing));
    // No page of its own is left to come in later and look like a leak.
    std::memset(mirror_, 0, buffer_bytes);
    upload(mirror_, 0, buffer_bytes, lane_.stream);
    wait_for(lane_);
  }

  void step() {
    parcels_.clear();
    end_ = graph_bytes, used_neighbour_ = false;
    if (!executable_ && one_in(16)) capture();
    if (one_in(4)) delay(lane_);
    if (executable_) replay();
    for (size_t count = 1 + pick(24); count > 0; count--) one_in(64) ? send_pageable() : send_block();
    release_the_steps_blocks();
    check();
  }

  void drop_graph() {
    const Relaxed relaxed;
    if (executable_) DRIVER(GraphExecDestroy(executable_));
    executable_ = nullptr;
  }

private:
  using Turn = std::shared_lock<std::shared_mutex>;

  size_t pick(size_t count) { return random_() % count; }
  bool one_in(size_t count) { return pick(count) == 0; }
  size_t pick_size(size_t largest) { return 1 + pick(largest >> pick(10)); }
  Source &pick_source() { return soak_.sources[pick(std::size(soak_.sources))]; }
  char *on_gpu(size_t offset) const { return reinterpret_cast<char *>(buffer_ + offset); }

  // Gives NULL at a limit. Blocks that live graphs hold can keep a request waiting for good, so no wait is long.
  char *acquire(Source &source, const Parcel &parcel) {
    pinned_acquire_options_t options = PINNED_INIT(pinned_acquire_options_t);
    options.timeout_us = one_in(4) ? 0 : 20000;
    void *block = nullptr;
    pulse->beat(source.name);
    const pinned_status_t status = !source.pool ? pinned_alloc(parcel.size, 0, &block)
                                   : options.timeout_us
                                       ? pinned_pool_acquire_with(source.pool, parcel.size, &options, &block)
                                       : pinned_pool_acquire(source.pool, parcel.size, &block);
    const bool at_limit = status == PINNED_ERR_EXHAUSTED || status == PINNED_ERR_TIMEOUT ||
                          (status == PINNED_ERR_OUT_OF_MEMORY && pinned_last_cuda_error() == 0);
    if (at_limit) return source.refused++, nullptr;
    expect_ok(status, source.name);
    source.served++;
    parcel.fill(static_cast<char *>(block));
    return static_cast<char *>(block);
  }

  void release(const Source &source, void *block) {
    source.pool &&one_in(2) ? OK(pinned_pool_release(source.pool, block)) : OK(pinned_free(block));
  }

  void release_after(const Source &source, void *block, cu::Stream stream) {
    source.pool &&one_in(2) ? OK(pinned_pool_release_after(source.pool, block, stream))
                            : OK(pinned_free_after(block, stream));
  }

  // Without this a GPU would finish most copies before anyone could overwrite their blocks.
  void delay(Lane &lane) {
    const Turn turn(lane.turn);
    const Relaxed relaxed;
    DRIVER(LaunchHostFunc(lane.stream, +[](void *) { std::this_thread::sleep_for(1ms); }, nullptr));
  }

  void upload(const char *from, size_t offset, size_t size, cu::Stream stream) {
    if (size > 0) DRIVER(MemcpyHtoDAsync(buffer_ + offset, from, size, stream));
  }

  void upload_and_record(const char *from, size_t offset, size_t size, Lane &lane) {
    const Turn turn(lane.turn);
    upload(from, offset, size, lane.stream);
    OK(pinned_record_use(from, lane.stream));
  }

  // The parts go last first, so that the copier cannot merge them.
  void upload_in_parts(const char *block, const Parcel &parcel) {
    std::vector<pinned_copy_t> copies;
    for (size_t at = 0, part = 1 + parcel.size / (1 + pick(24)); at < parcel.size; at += part)
      copies.push_back({on_gpu(parcel.offset + at), block + at, std::min(part, parcel.size - at)});
    std::reverse(copies.begin(), copies.end());
    const Turn turn(lane_.turn);
    OK(pinned_copy_batch(soak_.copier, copies.data(), copies.size(), lane_.stream));
  }

  // The rows are the left and the right halves of equal pieces. What is left over goes as one row.
  void upload_in_rows(const char *from, const Parcel &parcel) {
    const size_t width = 1 + parcel.size / (2 + pick(200)), height = parcel.size / width / 2, rest = 2 * width * height;
    char *to = on_gpu(parcel.offset);
    const Turn turn(lane_.turn);
    for (size_t at : {size_t{0}, width})
      OK(pinned_copy_2d(soak_.copier, to + at, 2 * width, from + at, 2 * width, width, height, lane_.stream));
    OK(pinned_copy_2d(soak_.copier, to + rest, 0, from + rest, 0, parcel.size - rest, 1, lane_.stream));
  }

  // The block becomes the host's end of a layout with two planes, and is released before or after that is destroyed.
  void upload_by_number_and_release(const Source &source, char *block, const Parcel &parcel) {
    const size_t count = 1 + pick(std::min<size_t>(64, parcel.size / 2)), piece = parcel.size / 2 / count,
                 rest = 2 * piece * count;
    char *to = on_gpu(parcel.offset);
    const pinned_plane_t planes[] = {{block, 2 * piece, to, 2 * piece, piece},
                                     {block + piece, 2 * piece, to + piece, 2 * piece, piece}};
    pinned_layout_config_t config = PINNED_INIT(pinned_layout_config_t);
    config.planes = planes, config.plane_count = 2, config.host_blocks = config.device_blocks = count;
    pinned_layout_t *layout = nullptr;
    OK(pinned_layout_create(soak_.copier, &config, &layout));

    std::vector<int64_t> ids(count);
    std::iota(ids.begin(), ids.end(), 0);
    std::shuffle(ids.begin(), ids.end(), random_);
    pinned_blocks_t blocks = PINNED_INIT(pinned_blocks_t);
    blocks.host_ids = blocks.device_ids = ids.data(), blocks.count = count;
    const bool releases_first = one_in(2);
    const Turn turn(lane_.turn);
    OK(pinned_upload(soak_.copier, to + rest, block + rest, parcel.size - rest, lane_.stream));
    if (releases_first) release(source, block);
    OK(pinned_upload_blocks(layout, &blocks, lane_.stream));
    OK(pinned_layout_destroy(layout));
    if (!releases_first) release(source, block);
    soak_.layouts++;
  }

  void release_the_steps_blocks() {
    const Turn turn(lane_.turn);
    OK(pinned_free_many_after(step_blocks_.data(), step_blocks_.size(), lane_.stream));
    step_blocks_.clear();
  }

  void send_block() {
    Source &source = pick_source();
    Parcel parcel{end_, pick_size(source.largest), random_(), source.name};
    if (char *block = end_ + parcel.size <= buffer_bytes ? acquire(source, parcel) : nullptr)
      parcel.way = send_and_give_up(source, block, parcel), expect(parcel);
  }

  // Tells which way it took.
  const char *send_and_give_up(const Source &source, char *block, const Parcel &parcel) {
    const size_t offset = parcel.offset, size = parcel.size;
    if (one_in(2048)) {
      // On some GPUs this wait would ruin a capture of any stream.
      std::vector<Turn> turns;
      for (Lane &lane : soak_.lanes) turns.emplace_back(lane.turn);
      upload(block, offset, size, lane_.stream);
      return OK(pinned_free_sync(block)), "pinned_free_sync";
    }
    if (one_in(64)) {
      upload_and_record(block, offset, size, lane_);
      OK(pinned_wait(block, PINNED_WAIT_FOREVER));
      std::memset(block, 0, size);
      return release(source, block), "pinned_wait";
    }
    if (size > 1 && one_in(32)) return upload_by_number_and_release(source, block, parcel), "a layout";
    switch (pick(10)) {
    case 0:
      upload_and_record(block, offset, size, lane_);
      return release(source, block), "a recorded use";
    case 1:
      upload_and_record(block, offset, size, lane_);
      return OK(pinned_free(soak_.passed_on.exchange(block))), "another thread's release";
    case 2:
      upload_and_record(block, offset, size / 2, neighbour_);
      upload_and_record(block + size / 2, offset + size / 2, size - size / 2, lane_);
      used_neighbour_ = true;
      return release(source, block), "uses on two streams";
    case 3:
      upload_in_parts(block, parcel);
      return release(source, block), "a copier's batch";
    case 4: {
      const Turn turn(lane_.turn);
      OK(pinned_upload(soak_.copier, on_gpu(offset), block, size, lane_.stream));
      return release(source, block), "a copier's upload";
    }
    case 5:
      upload_in_rows(block, parcel);
      return release(source, block), "a copier's rows";
    case 6: {
      const Turn turn(lane_.turn);
      upload(block, offset, size, lane_.stream);
      return step_blocks_.push_back(block), "a release with the step's other blocks";
    }
    default:
      const Turn turn(lane_.turn);
      upload(block, offset, size, lane_.stream);
      return release_after(source, block, lane_.stream), "a release on the stream";
    }
  }

  void send_pageable() {
    Parcel parcel{end_, 1 + pick(3 * MiB), random_(), "pageable memory"};
    if (end_ + parcel.size > buffer_bytes) return;
    parcel.fill(pageable_.data());
    parcel.way = upload_pageable(parcel);
    std::memset(pageable_.data(), 0, parcel.size);
    expect(parcel);
  }

  // Tells which way it took.
  const char *upload_pageable(const Parcel &parcel) {
    switch (pick(4)) {
    case 0:
      return upload_in_parts(pageable_.data(), parcel), "a copier's batch";
    case 1:
      return upload_in_rows(pageable_.data(), parcel), "a copier's rows";
    case 2:
      return upload_through_a_file(parcel), "a file";
    default:
      const Turn turn(lane_.turn);
      OK(pinned_upload(soak_.copier, on_gpu(parcel.offset), pageable_.data(), parcel.size, lane_.stream));
      return "a copier's upload";
    }
  }

  // Half of the bytes reach the file from the host, and half by way of the place on the GPU where the others belong.
  void upload_through_a_file(const Parcel &parcel) {
    const int fd = memfd_create("soak", 0);
    const size_t half = parcel.size / 2, rest = parcel.size - half;
    char *gpu = on_gpu(parcel.offset);
    const pinned_file_copy_t writes[] = {{gpu, half, rest, fd, 0}, {pageable_.data(), rest, 0, fd, 0}};
    const pinned_file_copy_t reads[] = {{gpu + half, rest, half, fd, 0}, {gpu, half, 0, fd, 0}};
    const Turn turn(lane_.turn);
    OK(pinned_upload(soak_.copier, gpu, pageable_.data() + rest, half, lane_.stream));
    OK(pinned_write_files(soak_.copier, writes, 2, nullptr, lane_.stream));
    OK(pinned_read_files(soak_.copier, reads, 2, nullptr, lane_.stream));
    close(fd);
    soak_.files++;
  }

  void expect(const Parcel &parcel) { parcels_.push_back(parcel), end_ += parcel.size; }

  // The block is released during the capture, and has to last for all the replays.
  void capture() {
    Source &source = pick_source();
    graphed_ = {0, pick_size(graph_bytes), random_(), source.name, "a graph"};
    char *block = acquire(source, graphed_);
    if (!block) return;
    cu::Handle graph = nullptr;
    {
      const std::lock_guard alone(lane_.turn);
      DRIVER(StreamBeginCapture(lane_.stream, one_in(2) ? cu::global_mode : cu::thread_local_mode));
      if (one_in(2)) {
        upload(block, 0, graphed_.size, lane_.stream);
        release_after(source, block, lane_.stream);
      } else {
        OK(pinned_upload(soak_.copier, on_gpu(0), block, graphed_.size, lane_.stream));
        release(source, block);
      }
      // Other threads' calls get time to ruin it.
      std::this_thread::sleep_for(200us);
      DRIVER(StreamEndCapture(lane_.stream, &graph));
    }
    const Relaxed relaxed;
    DRIVER(GraphInstantiateWithFlags(&executable_, graph, 0));
    DRIVER(GraphDestroy(graph));
    soak_.graphs++;
  }

  // The last replay is still queued when its graph is destroyed.
  void replay() {
    const Turn turn(lane_.turn);
    const Relaxed relaxed;
    DRIVER(MemsetD8Async(buffer_, 0, graphed_.size, lane_.stream));
    DRIVER(GraphLaunch(executable_, lane_.stream));
    parcels_.push_back(graphed_);
    soak_.replays++;
    if (one_in(4)) drop_graph();
  }

  // A wait on the stream itself would ruin a capture that began meanwhile.
  void wait_for(Lane &lane) {
    const Relaxed relaxed;
    {
      const Turn turn(lane.turn);
      DRIVER(EventRecord(event_, lane.stream));
    }
    pulse->beat("waiting for its stream");
    int code;
    while ((code = cu::EventQuery(event_)) == cu::not_ready) std::this_thread::sleep_for(500us);
    cu::check(code, "EventQuery", __FILE__, __LINE__);
  }

  void check() {
    if (used_neighbour_) wait_for(neighbour_);
    char *seen = one_in(16) ? pageable_.data() : mirror_;
    {
      const Turn turn(lane_.turn);
      seen == mirror_ ? DRIVER(MemcpyDtoHAsync(seen, buffer_, end_, lane_.stream))
                      : OK(pinned_download(soak_.copier, seen, on_gpu(0), end_, lane_.stream));
    }
    if (seen == mirror_) wait_for(lane_);
    for (const Parcel &parcel : parcels_) parcel.check(seen), soak_.checked_bytes += parcel.size;
  }

  Soak &soak_;
  std::mt19937_64 random_;
  Lane &lane_, &neighbour_;
  std::vector<char> pageable_;
  cu::DevicePointer buffer_ = 0;
  char *mirror_ = nullptr;
  cu::Handle event_ = nullptr, executable_ = nullptr;
  Parcel graphed_{};
  std::vector<Parcel> parcels_;
  std::vector<void *> step_blocks_;
  size_t end_ = 0;
  bool used_neighbour_ = false;
};

} // namespace

void work(Soak &soak, size_t index) {
  if (!cu::use_gpu()) fail("a thread cannot use the GPU");
  Worker worker(soak, index);
  for (int round = 1;; round++) {
    for (soak.resting++; soak.rounds_begun < round; std::this_thread::sleep_for(5ms)) {
      if (soak.ended) return;
      pulse->beat("resting");
    }
    while (soak.rounds_over < round) worker.step();
    worker.drop_graph();
  }
}
