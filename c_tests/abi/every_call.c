/* A program that uses every function. It stands for the programs of every release, so lines are only ever added. */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <pinned.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) CHECK((call) == PINNED_OK)

static void fail(int line, const char *text) {
  fprintf(stderr, "line %d: %s (%s)\n", line, text, pinned_last_error());
  exit(1);
}

static pinned_stream_t stream;
static int (*synchronize)(pinned_stream_t);

static void start_cuda(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context = NULL;
  int (*init)(unsigned), (*retain)(void **, int), (*make_current)(void *), (*create)(pinned_stream_t *, unsigned);
  CHECK(driver);
  *(void **)&init = dlsym(driver, "cuInit");
  *(void **)&retain = dlsym(driver, "cuDevicePrimaryCtxRetain");
  *(void **)&make_current = dlsym(driver, "cuCtxSetCurrent");
  *(void **)&create = dlsym(driver, "cuStreamCreate");
  *(void **)&synchronize = dlsym(driver, "cuStreamSynchronize");
  CHECK(!init(0) && !retain(&context, 0) && !make_current(context) && !create(&stream, 1));
}

static void count_line(uint32_t level, const char *message, void *lines) {
  *(int *)lines += (level == PINNED_LOG_INFO || level == PINNED_LOG_WARNING) && message[0];
}

static int32_t note_progress(uint64_t done, uint64_t total, void *finished) {
  *(int *)finished = done == total;
  return 0;
}

static int32_t count_region(uint32_t event, const pinned_descriptor_t *region, void *bytes) {
  *(size_t *)bytes += event == PINNED_REGION_ADDED ? region->length : 0 - region->length;
  return 0;
}

static void library(void) {
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  size_t released = 0;
  void *block;
  int lines = 0;
  CHECK(pinned_version() >= PINNED_VERSION && strchr(pinned_version_string(), '.'));
  OK(pinned_set_log_callback(count_line, &lines));
  OK(pinned_set_limit(4 * MIB));
  CHECK(pinned_alloc(8 * MIB, 0, &block) == PINNED_ERR_OUT_OF_MEMORY && !block);
  CHECK(pinned_last_error()[0] && pinned_last_cuda_error() == 0);
  CHECK(strcmp(pinned_status_name(PINNED_ERR_OUT_OF_MEMORY), "PINNED_ERR_OUT_OF_MEMORY") == 0);
  OK(pinned_set_limit(0));
  OK(pinned_alloc(MIB, PINNED_ZERO | PINNED_REQUIRE_CUDA, &block));
  OK(pinned_stats(&stats));
  CHECK(stats.requested_bytes == MIB && lines > 0 && ((char *)block)[MIB - 1] == 0);
  OK(pinned_set_log_callback(NULL, NULL));
  OK(pinned_free(block));
  OK(pinned_trim(0, &released));
  CHECK(released == stats.held_bytes);
  OK(pinned_invalidate());
}

static void blocks(void) {
  pinned_alloc_options_t options = PINNED_INIT(pinned_alloc_options_t);
  pinned_info_t info = PINNED_INIT(pinned_info_t);
  size_t end = 0, count = 0;
  void *block;
  int finished = 0;
  options.alignment = MIB;
  options.backing = PINNED_BACKING_REGISTERED;
  options.gpu_kind = PINNED_GPU_ORDINAL;
  options.progress = note_progress;
  options.progress_data = &finished;
  OK(pinned_alloc_with(1000, &options, &block));
  OK(pinned_memset(block, 7, 1000));
  OK(pinned_query((char *)block + 999, &info));
  OK(pinned_chunks(block, &end, 1, &count));
  CHECK(finished && (uintptr_t)block % MIB == 0 && ((char *)block)[999] == 7 && end == 1000 && count == 1);
  CHECK(info.base == block && info.size == 1000 && info.device_ptr && info.backing == PINNED_BACKING_REGISTERED);
  CHECK(info.kind == PINNED_KIND_BLOCK);
  OK(pinned_record_use(block, stream));
  OK(pinned_wait(block, PINNED_WAIT_FOREVER));
  OK(pinned_free_after(block, stream));
  CHECK(pinned_free(block) == PINNED_ERR_DOUBLE_FREE);
  OK(pinned_alloc(1, 0, &block));
  OK(pinned_free_sync(block));
}

static void registrations(void) {
  static char memory[2][1 << 17];
  pinned_register_options_t options = PINNED_INIT(pinned_register_options_t);
  pinned_export_t exported = PINNED_INIT(pinned_export_t);
  void *shared, *imported;
  size_t size = 0;
  options.flags = PINNED_READ_ONLY;
  OK(pinned_register(memory[0], 100, 0));
  OK(pinned_register_with(memory[1], 100, &options));
  CHECK(pinned_register(memory[0], 100, 0) == PINNED_ERR_ALREADY_PINNED);
  OK(pinned_unregister(memory[0]));
  OK(pinned_unregister(memory[1]));

  OK(pinned_alloc(MIB, PINNED_SHAREABLE, &shared));
  OK(pinned_export(shared, &exported));
  OK(pinned_import(exported.fd, NULL, &imported, &size));
  strcpy(shared, "seen");
  CHECK(close(exported.fd) == 0 && size == exported.size && strcmp((char *)imported + exported.offset, "seen") == 0);
  OK(pinned_unregister(imported));
  OK(pinned_free(shared));
}

static void pools(void) {
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  pinned_acquire_options_t options = PINNED_INIT(pinned_acquire_options_t);
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  pinned_descriptor_t region, described;
  pinned_pool_t *pool;
  size_t announced = 0, count = 0, released = 0;
  void *first, *second;
  config.name = "slots";
  config.block_size = MIB;
  config.max_blocks = 1;
  config.flags = PINNED_TRANSPORT;
  config.region_callback = count_region;
  config.region_data = &announced;
  OK(pinned_pool_create(&config, &pool));
  OK(pinned_pool_reserve(pool, MIB));
  OK(pinned_pool_acquire(pool, MIB, &first));
  OK(pinned_pool_regions(pool, &region, 1, &count));
  OK(pinned_describe(first, &described));
  CHECK(count == 1 && announced == region.length && described.address == region.address && described.length == MIB);
  CHECK(pinned_pool_acquire(pool, 1, &second) == PINNED_ERR_EXHAUSTED);
  OK(pinned_pool_release_after(pool, first, stream));
  options.timeout_us = PINNED_WAIT_FOREVER;
  OK(pinned_pool_acquire_with(pool, 1, &options, &second));
  OK(pinned_pool_release(pool, second));
  OK(pinned_pool_reset_peaks(pool));
  OK(pinned_pool_stats(pool, &stats));
  CHECK(first == second && stats.cached_bytes == MIB && stats.peak_in_use_bytes == 0 && stats.failures == 1);
  OK(pinned_pool_trim(pool, 0, &released));
  CHECK(released == MIB && announced == 0);
  OK(pinned_pool_invalidate(pool));
  OK(pinned_pool_close(pool));
  CHECK(pinned_pool_acquire(pool, 1, &first) == PINNED_ERR_CANCELLED);
  OK(pinned_pool_destroy(pool));
}

static void copies(void) {
  pinned_copier_config_t config = PINNED_INIT(pinned_copier_config_t);
  pinned_copier_stats_t used = PINNED_INIT(pinned_copier_stats_t);
  pinned_device_buffer_t buffer = PINNED_INIT(pinned_device_buffer_t), found = PINNED_INIT(pinned_device_buffer_t);
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  pinned_copier_t *copier;
  pinned_copy_t copy;
  FILE *file = tmpfile();
  char text[9] = "", *device;
  size_t released = 0;
  config.threads = 2;
  config.staging_bytes = MIB;
  CHECK(file && write(fileno(file), "-ef", 3) == 3);
  OK(pinned_copier_create(&config, &copier));
  OK(pinned_device_set_limits(0, MIB, 0));
  OK(pinned_device_alloc(0, 8, &buffer));
  device = buffer.ptr;
  copy.dst = device + 6, copy.src = "gh", copy.size = 2;
  OK(pinned_upload(copier, device, "ab", 2, stream));
  OK(pinned_device_write(copier, device, 2, "cd", 2, stream));
  OK(pinned_upload_file(copier, device + 4, fileno(file), 1, 2, stream));
  OK(pinned_copy_batch(copier, &copy, 1, stream));
  OK(pinned_download(copier, text, device, 4, stream));
  OK(pinned_device_read(copier, text + 4, device, 4, 4, stream));
  OK(pinned_copier_stats(copier, &used));
  OK(pinned_device_query(device + 7, &found));
  CHECK(strcmp(text, "abcdefgh") == 0 && used.threads == 2 && used.file_bytes == 2 && found.ptr == device);
  OK(pinned_device_record_use(device, stream));
  OK(pinned_device_free_after(device, stream));
  CHECK(synchronize(stream) == 0 && fclose(file) == 0);
  OK(pinned_device_alloc(0, 8, &buffer));
  OK(pinned_device_free(buffer.ptr));
  OK(pinned_device_stats(0, &stats));
  OK(pinned_device_trim(0, 0, &released));
  CHECK(stats.limit_bytes == MIB && stats.hits == 1 && released == stats.held_bytes);
  OK(pinned_copier_destroy(copier));
}

static void layouts(void) {
  pinned_layout_config_t config = PINNED_INIT(pinned_layout_config_t);
  pinned_blocks_t pairs = PINNED_INIT(pinned_blocks_t);
  pinned_device_buffer_t buffer = PINNED_INIT(pinned_device_buffer_t);
  const int64_t first = 0, second = 1;
  pinned_plane_t plane;
  pinned_copier_t *copier;
  pinned_layout_t *layout;
  OK(pinned_copier_create(NULL, &copier));
  OK(pinned_alloc(4, 0, &plane.host));
  OK(pinned_device_alloc(0, 2, &buffer));
  memcpy(plane.host, "ab--", 4);
  plane.device = buffer.ptr, plane.host_stride = plane.device_stride = plane.size = 2;
  config.planes = &plane, config.plane_count = 1, config.host_blocks = 2, config.device_blocks = 1;
  OK(pinned_layout_create(copier, &config, &layout));
  pairs.host_ids = pairs.device_ids = &first, pairs.count = 1;
  OK(pinned_upload_blocks(layout, &pairs, stream));
  pairs.host_ids = &second;
  OK(pinned_download_blocks(layout, &pairs, stream));
  CHECK(synchronize(stream) == 0 && memcmp(plane.host, "abab", 4) == 0);
  OK(pinned_layout_destroy(layout));
  OK(pinned_device_free(buffer.ptr));
  OK(pinned_free(plane.host));
  OK(pinned_copier_destroy(copier));
}

static void rows_and_files(void) {
  pinned_file_options_t options = PINNED_INIT(pinned_file_options_t);
  pinned_copier_stats_t used = PINNED_INIT(pinned_copier_stats_t);
  pinned_device_buffer_t buffer = PINNED_INIT(pinned_device_buffer_t);
  pinned_file_copy_t copy;
  pinned_copier_t *copier;
  FILE *file = tmpfile();
  char text[5] = "";
  CHECK(file);
  OK(pinned_copier_create(NULL, &copier));
  OK(pinned_device_alloc(0, 4, &buffer));
  OK(pinned_copy_2d(copier, buffer.ptr, 2, "ab-cd", 3, 2, 2, stream));
  copy.memory = buffer.ptr, copy.size = 4, copy.offset = 1, copy.fd = fileno(file), copy.reserved = 0;
  options.flags = PINNED_DROP_CACHE;
  OK(pinned_write_files(copier, &copy, 1, &options, stream));
  copy.memory = text;
  OK(pinned_read_files(copier, &copy, 1, NULL, stream));
  OK(pinned_copier_stats(copier, &used));
  CHECK(strcmp(text, "abcd") == 0 && used.written_file_bytes == 4 && used.file_bytes == 4 && fclose(file) == 0);
  OK(pinned_device_free(buffer.ptr));
  OK(pinned_copier_destroy(copier));
}

static void many_blocks(void) {
  void *blocks[3] = {NULL, NULL, NULL};
  OK(pinned_alloc(1, 0, &blocks[0]));
  OK(pinned_alloc(1, 0, &blocks[2]));
  OK(pinned_free_many_after(blocks, 3, stream));
  CHECK(pinned_free(blocks[2]) == PINNED_ERR_DOUBLE_FREE);
}

static void spare_memory(void) {
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  pinned_pool_t *pool;
  int tries;
  config.spare_bytes = 2 * MIB;
  OK(pinned_pool_create(&config, &pool));
  for (tries = 0; tries < 10000 && stats.cached_bytes < config.spare_bytes; tries++) {
    poll(NULL, 0, 1);
    OK(pinned_pool_stats(pool, &stats));
  }
  CHECK(stats.cached_bytes >= config.spare_bytes);
  OK(pinned_pool_destroy(pool));
}

static void dumps(void) {
  FILE *file = tmpfile();
  char first = 0;
  CHECK(file);
  OK(pinned_dump_fd(fileno(file)));
  CHECK(pread(fileno(file), &first, 1, 0) == 1 && first == '{' && fclose(file) == 0);
  OK(pinned_dump("/dev/null"));
}

int main(void) {
  start_cuda();
  library();
  blocks();
  registrations();
  pools();
  copies();
  layouts();
  rows_and_files();
  many_blocks();
  spare_memory();
  dumps();
  return 0;
}
