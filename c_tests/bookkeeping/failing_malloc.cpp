// The library's own malloc fails. Calls give PINNED_ERR_OUT_OF_MEMORY or succeed, and releases always succeed.
#include "support/files.hpp"

#include <link.h>

extern "C" {
void *__libc_malloc(size_t);
void *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);
}

namespace {

uintptr_t library_start = 0, library_end = 0;
// How many more of the library's requests succeed.
std::atomic<int64_t> allowed = INT64_MAX;

bool fails(void *caller) {
  return library_start <= uintptr_t(caller) && uintptr_t(caller) < library_end && --allowed < 0;
}

void fail_after(int64_t count) {
  auto find_code = [](dl_phdr_info *object, size_t, void *) {
    for (int i = 0; i < object->dlpi_phnum && std::strstr(object->dlpi_name, "libpinned"); i++)
      if (const auto &segment = object->dlpi_phdr[i]; segment.p_type == PT_LOAD && segment.p_flags & PF_X)
        library_start = object->dlpi_addr + segment.p_vaddr, library_end = library_start + segment.p_memsz;
    return 0;
  };
  dl_iterate_phdr(find_code, nullptr);
  allowed = count;
}

// Returns whether any request failed.
bool heal() { return allowed.exchange(INT64_MAX) < 0; }

bool succeeded(pinned_status_t status) {
  if (status != PINNED_OK) REFUSED(status, OUT_OF_MEMORY, "bookkeeping");
  return status == PINNED_OK;
}

// Returns whether all of them succeeded.
bool make_every_kind_of_call(cu::Stream stream) {
  static char memory[100];
  bool all = true;
  auto done = [&](pinned_status_t status) { return all &= succeeded(status), status == PINNED_OK; };
  pinned_pool_t *pool = nullptr;
  void *block = nullptr;
  if (done(pinned_pool_create(nullptr, &pool))) {
    if (done(pinned_pool_acquire(pool, MiB, &block))) OK(pinned_record_use(block, stream));
    OK(pinned_pool_release_after(pool, block, stream));
    OK(pinned_pool_destroy(pool));
  }
  for (uint32_t flags : {0, PINNED_SHAREABLE})
    if (done(pinned_alloc(100, flags, &block))) query(block), OK(pinned_free_sync(block));
  if (done(pinned_register(memory, sizeof memory, 0))) OK(pinned_unregister(memory));
  done(pinned_dump("/dev/null"));
  OK(pinned_trim(0, nullptr));
  CHECK_EQ(process_stats().held_bytes, 0);
  return all;
}

} // namespace

extern "C" void *malloc(size_t size) noexcept {
  return fails(__builtin_return_address(0)) ? nullptr : __libc_malloc(size);
}

extern "C" void *realloc(void *memory, size_t size) noexcept {
  return fails(__builtin_return_address(0)) ? nullptr : __libc_realloc(memory, size);
}

extern "C" int posix_memalign(void **out, size_t alignment, size_t size) noexcept {
  *out = fails(__builtin_return_address(0)) ? nullptr : __libc_memalign(alignment, size);
  return *out ? 0 : ENOMEM;
}

TEST(malloc_can_fail_for_good_at_any_point, NO_GPU) {
  int64_t count = 0;
  for (;; count += 7) {
    in_case("failing after " + std::to_string(count));
    const Ending ending = in_child([&] {
      cu::Stream stream = nullptr;
      if (has_cuda()) CHECK(cu::use_gpu()), CU(StreamCreate(&stream, cu::non_blocking));
      fail_after(count);
      const bool all = make_every_kind_of_call(stream);
      CHECK(count > 0 || !all);
      if (!heal()) std::_Exit(42);
      CHECK(make_every_kind_of_call(stream));
    });
    if (ending.status == 42 << 8) break;
    if (ending.status != 0 || !ending.output.empty()) fail(__FILE__, __LINE__, ending.output);
  }
  CHECK_LE(100, count);
}

TEST(with_no_malloc_a_crowded_pool_refuses_more_and_takes_all_back, NO_GPU) {
  const Pool pool;
  // Its lists are full, and too long to double within the reserve.
  std::vector<char *> blocks((1 << 20) - 100);
  for (char *&block : blocks) block = pool.acquire(256);
  fail_after(0);
  void *block = nullptr;
  while (succeeded(pinned_pool_acquire(pool, 256, &block))) blocks.push_back(static_cast<char *>(block));
  REFUSED(pinned_dump("/dev/null"), OUT_OF_MEMORY, "bookkeeping");
  for (char *each : blocks) pool.release(each);
  CHECK_EQ(pool.stats().in_use_blocks, 0);
  CHECK(heal());
  pool.release(pool.acquire(256));
}

TEST(with_no_malloc_a_long_batch_is_refused, SIM) {
  const Copier copier;
  const Lane lane;
  char *block = allocate(MiB);
  std::vector<pinned_copy_t> copies;
  for (size_t at = 0; at < MiB; at += 2) copies.push_back({on_gpu(lane) + at, block + at, 1});
  fail_after(0);
  REFUSED(pinned_copy_batch(copier, copies.data(), copies.size(), lane), OUT_OF_MEMORY, "bookkeeping");
  CHECK(heal());
}

TEST(with_no_malloc_a_long_list_of_files_is_refused, SIM) {
  const Copier copier;
  const Lane lane;
  const FileList list = file_entries(on_gpu(lane), file_of(Bytes(MiB), O_RDWR), MiB / 2, 1, 1);
  for (FileCall call : {pinned_read_files, pinned_write_files}) {
    fail_after(0);
    REFUSED(copy_files(call, copier, list, lane), OUT_OF_MEMORY, "bookkeeping");
    CHECK(heal());
  }
}
