// Managed memory at either end of a copy, and confidential computing, where our own blocks are managed memory.
#include "support/copier.hpp"

namespace {

constexpr size_t size = 4 * MiB;

// Copies `bytes` in `count` pieces that are not neighbours in the batch.
void copy_in_pieces(const Copier &copier, const Lane &lane, char *to, const char *from, size_t bytes, size_t count) {
  std::vector<pinned_copy_t> copies;
  for (size_t end = bytes, piece = bytes / count; end > 0; end -= piece)
    copies.push_back({to + end - piece, from + end - piece, piece});
  OK(pinned_copy_batch(copier, copies.data(), copies.size(), lane));
}

// Sends `host` to `device` and back, by single copies and by batches.
void check_every_call(const Copier &copier, const Lane &lane, char *host, char *device) {
  static uint64_t seed = 0;
  for (size_t bytes : {KiB, size})
    for (size_t pieces : {0, 2, 32}) {
      in_case(std::to_string(bytes) + " bytes in " + std::to_string(pieces) + " pieces");
      fill(host, bytes, ++seed);
      if (pieces == 0)
        OK(pinned_upload(copier, device, host, bytes, lane));
      else
        copy_in_pieces(copier, lane, device, host, bytes, pieces);
      CHECK(read_gpu(lane, device, bytes) == pattern_of(bytes, seed));
      std::memset(host, 0, bytes);
      if (pieces == 0)
        OK(pinned_download(copier, host, device, bytes, lane));
      else
        copy_in_pieces(copier, lane, host, device, bytes, pieces);
      CU(StreamSynchronize(lane.stream));
      CHECK(holds(host, bytes, seed));
    }
}

} // namespace

TEST(managed_memory_can_be_the_hosts_end, CUDA) {
  const Copier copier;
  const Lane lane(size);
  for (char *device : {on_gpu(lane), managed_memory(size)})
    check_every_call(copier, lane, managed_memory(size), device);
  CHECK_EQ(copier.stats().gathered_bytes + copier.stats().staged_bytes, 0);
}

TEST(managed_memory_can_be_the_gpus_end, CUDA) {
  const Copier copier;
  const Lane lane;
  for (char *host : {allocate(size), map_untouched(size)}) check_every_call(copier, lane, host, managed_memory(size));
}

TEST(one_batch_takes_managed_memory_at_both_ends, CUDA) {
  const Copier copier;
  const Lane lane;
  char *managed = managed_memory(size), *block = allocate(2 * KiB), *gpu = on_gpu(lane);
  write_gpu(lane, pattern_of(KiB, 1));
  fill(block, KiB, 2), fill(managed + 2 * KiB, KiB, 3);
  const pinned_copy_t copies[] = {{managed, block, KiB},
                                  {managed + KiB, gpu, KiB},
                                  {block + KiB, managed + 2 * KiB, KiB},
                                  {gpu + KiB, managed + 2 * KiB, KiB}};
  OK(pinned_copy_batch(copier, copies, 4, lane));
  CHECK(lane.received(KiB, 3, KiB));
  CHECK(holds(managed, KiB, 2) && holds(managed + KiB, KiB, 1) && holds(block + KiB, KiB, 3));
}

TEST(a_copy_of_managed_memory_is_in_the_streams_order, CUDA) {
  const Copier copier;
  Lane lane;
  char *managed = managed_memory(size), *block = allocate(MiB);
  fill(block, MiB, 1);
  lane.hold_up();
  const ResumeSoon resume(lane);
  OK(pinned_upload(copier, managed, block, MiB, lane));
  OK(pinned_upload(copier, on_gpu(lane), managed, MiB, lane));
  CHECK(lane.received(MiB, 1));
}

TEST(a_copier_works_with_confidential_computing, SIMS) {
  setenv("SIM_CONFIDENTIAL", "1", 1);
  const Copier copier;
  const Lane lane(size);
  for (char *host : {allocate(size), map_untouched(size)})
    for (char *device : {on_gpu(lane), managed_memory(size)}) check_every_call(copier, lane, host, device);
  CHECK(copier.stats().staged_bytes > 0);
}

TEST(a_block_of_managed_memory_is_queried_checked_and_followed, SIMS) {
  setenv("SIM_CONFIDENTIAL", "1", 1);
  const Copier copier;
  Lane lane;
  const Pool pool;
  char *single = pool.acquire(KiB), *batched = pool.acquire(KiB);
  CHECK(query(single + 5).backing == PINNED_BACKING_HOST_ALLOC && query(single + 5).device_ptr == single);
  REFUSED(pinned_upload(copier, single, batched, KiB, lane), INVALID_ARGUMENT, "is not GPU memory");
  lane.hold_up();
  OK(pinned_upload(copier, on_gpu(lane), single, KiB, lane));
  copy_in_pieces(copier, lane, on_gpu(lane), batched, KiB, 16);
  pool.release(single), pool.release(batched);
  CHECK_EQ(pool.stats().pending_bytes, 2 * KiB);
  REFUSED(pinned_upload(copier, on_gpu(lane), single, KiB, lane), UNKNOWN_POINTER, "may have been released");
  lane.finish();
  CHECK_EQ(pool.stats().pending_bytes, 0);
}
