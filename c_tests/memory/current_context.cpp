// PINNED_CURRENT_CONTEXT: memory and copiers that belong to the caller's context.
#include "support/gpu.hpp"

#include <sys/mman.h>

namespace cu {
CU_DECLARE(MemGetAddressRange, _v2, void **, size_t *, const void *)
}

namespace {

pinned_status_t create_copier(pinned_copier_t **copier) {
  pinned_copier_config_t config = PINNED_INIT(pinned_copier_config_t);
  config.flags = PINNED_CURRENT_CONTEXT, config.staging_bytes = 2 * MiB;
  return pinned_copier_create(&config, copier);
}

} // namespace

TEST(the_current_context_pins_exactly_the_block_until_it_is_freed, CUDA) {
  CHECK(cu::use_gpu());
  for (const size_t size : {size_t{1}, 3 * MiB + 5}) {
    char *block = allocate(size, PINNED_CURRENT_CONTEXT);
    void *start = nullptr;
    size_t pinned = 0;
    CU(MemGetAddressRange(&start, &pinned, block + size - 1));
    CHECK(start == block && pinned == size && chunk_ends(block) == std::vector{size});
    round_trip(block, size);
    OK(pinned_free(block));
    CHECK(!driver_has_pinned(block));
    CHECK_EQ(process_stats().held_bytes, 0);
  }
}

TEST(work_in_the_current_context_never_starts_a_primary_one, MODERN) {
  cu::Handle context = nullptr;
  CU(Init(0));
  CU(CtxCreate(&context, 0, 0));
  char *block = allocate(MiB, PINNED_CURRENT_CONTEXT), *own = map_untouched(MiB), *pageable = map_untouched(4 * MiB);
  OK(pinned_register(own, MiB, PINNED_CURRENT_CONTEXT));
  pinned_copier_t *copier = nullptr;
  OK(create_copier(&copier));
  Lane lane(4 * MiB);
  fill(pageable, 4 * MiB, 1);
  OK(pinned_upload(copier, reinterpret_cast<void *>(lane.buffer), pageable, 4 * MiB, lane));
  CHECK(lane.received(4 * MiB, 1));

  CU(CtxDestroy(context));
  CHECK_EQ(query(block).backing, PINNED_BACKING_PAGEABLE);
  OK(pinned_copier_destroy(copier));
  OK(pinned_free(block));
  OK(pinned_unregister(own));
  CHECK_EQ(process_stats().held_bytes + process_stats().registered_bytes, 0);
  unsigned flags = 0;
  int active = 0;
  CU(DevicePrimaryCtxGetState(0, &flags, &active));
  CHECK(!active);
  munmap(own, MiB), munmap(pageable, 4 * MiB);
}

TEST(the_current_context_has_to_exist_and_to_be_the_only_choice, CUDA) {
  void *block = nullptr;
  pinned_copier_t *copier = nullptr;
  REFUSED(pinned_alloc(MiB, PINNED_CURRENT_CONTEXT, &block), INVALID_ARGUMENT, "no live context");
  REFUSED(create_copier(&copier), INVALID_ARGUMENT, "no live context");
  CHECK(cu::use_gpu());
  REFUSED(pinned_alloc(MiB, PINNED_CURRENT_CONTEXT | PINNED_WRITE_COMBINED, &block), INVALID_ARGUMENT,
          "PINNED_CURRENT_CONTEXT");
  const auto name_a_gpu = [](auto &it) { it.flags = PINNED_CURRENT_CONTEXT, it.gpu_kind = PINNED_GPU_ORDINAL; };
  REFUSED(try_allocate(MiB, name_a_gpu), INVALID_ARGUMENT, "PINNED_GPU_ORDINAL");
  REFUSED(try_create([](auto &it) { it.flags = PINNED_CURRENT_CONTEXT; }), INVALID_ARGUMENT,
          "does not apply to a pool");
  check_nothing_is_held();
}
