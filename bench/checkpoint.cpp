// pinned_read_files and pinned_write_files beside one large range, a call for each tensor, and plain reads and writes.
#include "pieces.hpp"
#include "rows.hpp"
#include "temporary_file.hpp"

#include <ctime>
#include <deque>
#include <sys/stat.h>

namespace {

// As in a safetensors file, the tensors follow a header and are not aligned to pages.
constexpr size_t total = GiB, header = 1000;
constexpr size_t smallest = 256 * KiB, gap = 512, extent = total / smallest * (smallest + gap);
constexpr size_t shards = 16;

using Files = std::deque<TemporaryFile>;

double rate(double time) { return total / time / 1e9; }
const char *name_of(size_t files) { return files == 1 ? "1 file" : "16 files"; }

Files empty_files(size_t count, int access) {
  Files files;
  for (size_t i = 0; i < count; i++) files.emplace_back(access);
  return files;
}

Files reopened(const Files &files, int flags) {
  Files again;
  for (const TemporaryFile &file : files) again.emplace_back(file, flags);
  return again;
}

// The data from `header` on, divided equally. Each file's header is the data that comes before its share.
Files checkpoint(const Bench &bench, size_t count) {
  Files files = empty_files(count, O_RDWR);
  fill(bench.mirror, header + total);
  on_threads(count, [&](int i, auto) { files[i].append(bench.mirror + i * (total / count), header + total / count); });
  return files;
}

// Tensors of one size that follow each other in the files. In memory they are shuffled, and no two are neighbours.
struct Tensors : Pieces {
  explicit Tensors(size_t size, size_t bytes = total) : Pieces(bytes, size, size + gap, header) { shuffle(); }

  std::vector<pinned_file_copy_t> entries(char *memory, const Files &files, size_t start = header) const {
    const size_t share = total / files.size();
    std::vector<pinned_file_copy_t> list;
    for (size_t i = 0; i < count(); i++)
      list.push_back({memory + offset(i), size, start + i * size % share, files[i * size / share].fd, 0});
    return list;
  }
};

void read_files(const Bench &bench, const Copier &copier, const std::vector<pinned_file_copy_t> &entries) {
  check(pinned_read_files(copier, entries.data(), entries.size(), nullptr, bench.stream));
}

double one_range(const Bench &bench, const Copier &copier, int fd) {
  return Pieces(total, total, total, header).to_device(bench, [&] {
    check(pinned_upload_file(copier, bench.pointer(), fd, header, total, bench.stream));
  });
}

double in_one_call(const Bench &bench, const Copier &copier, const Files &files, size_t size) {
  const Tensors tensors(size);
  const auto entries = tensors.entries(bench.pointer(), files);
  return tensors.to_device(bench, [&] { read_files(bench, copier, entries); });
}

// This is slow, so it loads a quarter of the checkpoint. Returns the seconds that all would take at that rate.
double call_by_call(const Bench &bench, const Copier &copier, const Files &files, size_t size) {
  const Tensors tensors(size, total / 4);
  const auto entries = tensors.entries(bench.pointer(), files);
  return 4 * tensors.to_device(bench, [&] {
    for (const pinned_file_copy_t &entry : entries)
      check(pinned_upload_file(copier, entry.memory, entry.fd, entry.offset, entry.size, bench.stream));
  });
}

void cached_to_gpu(const Bench &bench, const Copier &copier, const Files &whole, const Files &sharded) {
  constexpr size_t sizes[] = {smallest, MiB, 4 * MiB, 32 * MiB};
  Contenders contenders = {[&] { return one_range(bench, copier, whole[0].fd); }};
  for (size_t size : sizes) {
    contenders.push_back([&, size] { return in_one_call(bench, copier, whole, size); });
    contenders.push_back([&, size] { return in_one_call(bench, copier, sharded, size); });
    contenders.push_back([&, size] { return call_by_call(bench, copier, whole, size); });
  }
  const auto time = in_turns(3, contenders);
  std::printf("A cached checkpoint of 1 GiB to the GPU, by the size of its tensors, GB/s; one large range %.1f\n",
              rate(time[0]));
  for (size_t i = 0; i < std::size(sizes); i++) {
    const double one = time[3 * i + 1], many = time[3 * i + 2], each = time[3 * i + 3];
    std::printf("  %-7s 1 file %4.1f (%.0f%%)  16 files %4.1f (%.0f%%)  a call for each tensor %4.1f (%.2fx)\n",
                size_name(sizes[i]).c_str(), rate(one), 100 * time[0] / one, rate(many), 100 * time[0] / many,
                rate(each), each / one);
  }
}

void cached_to_host(const Bench &bench, const Copier &copier, const Files &whole) {
  const Tensors tensors(MiB);
  const Pieces range(total, total, total, header);
  const Pageable touched(extent);
  auto ours = [&](char *memory) { read_files(bench, copier, tensors.entries(memory, whole)); };
  auto plain = [&](char *memory) { read_on_threads(whole[0].fd, memory, total, header, 1, total); };
  auto into_fresh = [&](const Pieces &pieces, auto read) {
    const Pageable fresh(extent);
    const double time = seconds([&] { read(fresh.get()); });
    return pieces.expect(fresh.get(), 0), time;
  };
  auto into_touched = [&](const Pieces &pieces, auto read) {
    return pieces.to_host(bench, touched.get(), [&] { read(touched.get()); });
  };
  touch_memory_once(2 * total);
  const auto time = in_turns(3,
                             {[&] { return into_fresh(tensors, ours); }, [&] { return into_fresh(range, plain); },
                              [&] { return into_touched(tensors, ours); }, [&] { return into_touched(range, plain); }},
                             false);
  std::puts("The same file to pageable memory, in tensors of 1 MiB");
  for (int i : {0, 2})
    std::printf("  %-7s pinned_read_files %4.1f  one thread's read %.1f (%.2fx)\n", i ? "touched" : "fresh",
                rate(time[i]), rate(time[i + 1]), time[i + 1] / time[i]);
}

// Adds the CPU time that the whole process spends during `work` to `samples`.
void count_cpu(std::vector<double> &samples, const std::function<void()> &work) {
  const std::clock_t before = std::clock();
  work();
  samples.push_back(double(std::clock() - before) / CLOCKS_PER_SEC);
}

// The seconds that `save` takes to write the GPU's tensors to new files.
double into_new_files(const Bench &bench, size_t count, int access, const std::function<void(const Files &)> &save) {
  const Files files = empty_files(count, access), readable = reopened(files, O_RDONLY);
  const size_t share = total / count;
  const double time = seconds([&] { save(files); });
  for (const TemporaryFile &file : files) {
    struct stat status;
    require(fstat(file.fd, &status) == 0 && size_t(status.st_size) == share, "A saved file has the wrong size.");
  }
  in_parts(total, [&](size_t start, size_t length) {
    for (size_t at = start; at < start + length; at += MiB)
      require(pread(readable[at / share].fd, bench.mirror + at, MiB, at % share) == MiB, "A read failed.");
  });
  expect(bench.mirror, total, header);
  return time;
}

} // namespace

void cached_checkpoint() {
  const Bench bench(extent);
  const Copier copier;
  const Files whole = checkpoint(bench, 1), sharded = checkpoint(bench, shards);
  cached_to_gpu(bench, copier, whole, sharded);
  cached_to_host(bench, copier, whole);
}

void uncached_checkpoint() {
  const Bench bench(extent);
  const Copier copier;
  const Tensors tensors(smallest);
  const Files whole = checkpoint(bench, 1), sharded = checkpoint(bench, shards);
  const Files whole_direct = reopened(whole, O_RDONLY | O_DIRECT);
  const Files sharded_direct = reopened(sharded, O_RDONLY | O_DIRECT);
  auto evict = [&] {
    for (const Files *files : {&whole, &sharded})
      for (const TemporaryFile &file : *files) file.evict();
  };

  // The plain reads come first: a buffered one, and then two ways to keep a disk full.
  constexpr size_t plain_reads = 3;
  const Files *const loads[] = {&whole_direct, &whole, &sharded_direct, &sharded};
  std::vector<double> cpu[plain_reads + std::size(loads)];
  Contenders contenders;
  auto add_plain_read = [&](int fd, int threads, size_t step) {
    contenders.push_back([&, fd, threads, step, i = contenders.size()] {
      evict();
      return bench.download(bench.mirror, total, [&] {
        count_cpu(cpu[i], [&] { read_on_threads(fd, bench.mirror, total, 0, threads, step); });
      });
    });
  };
  add_plain_read(whole[0].fd, 1, 16 * MiB);
  add_plain_read(whole_direct[0].fd, 16, MiB);
  add_plain_read(whole_direct[0].fd, 4, 16 * MiB);
  for (const Files *files : loads)
    contenders.push_back([&, entries = tensors.entries(bench.pointer(), *files), i = contenders.size()] {
      evict();
      return tensors.to_device(bench, [&] { count_cpu(cpu[i], [&] { read_files(bench, copier, entries); }); });
    });

  const auto time = in_turns(3, contenders, false);
  const double disk = *std::min_element(time.begin(), time.begin() + plain_reads), plain_cpu = quantile(cpu[0], 0.5);
  std::printf("A checkpoint of 1 GiB in tensors of 256 KiB, not cached, GB/s\n"
              "  the disk %.2f  one thread's buffered read %.2f, with %.2f s of CPU time\n",
              rate(disk), rate(time[0]), plain_cpu);
  for (size_t load = 0; load < std::size(loads); load++) {
    const double ours = time[plain_reads + load], our_cpu = quantile(cpu[plain_reads + load], 0.5);
    std::printf("  %-8s %-8s %.2f (%.0f%%), with %.2f s of CPU time (%.2fx)\n", name_of(loads[load]->size()),
                load % 2 ? "buffered" : "direct", rate(ours), 100 * disk / ours, our_cpu, our_cpu / plain_cpu);
  }
}

void saved_checkpoint() {
  const Bench bench(extent);
  const Copier copier;
  const Tensors tensors(4 * MiB);
  tensors.fill_device(bench);
  auto ours = [&](const Files &files) {
    const auto entries = tensors.entries(bench.pointer(), files, 0);
    check(pinned_write_files(copier, entries.data(), entries.size(), nullptr, bench.stream));
  };
  // It reuses one pinned buffer, which is the fastest way for cuMemcpy.
  auto plain = [&](const Files &files) {
    for (const pinned_file_copy_t &entry : tensors.entries(bench.pointer(), files, 0)) {
      CU(MemcpyDtoH(bench.mirror, cu::DevicePointer(entry.memory), entry.size));
      require(write(entry.fd, bench.mirror, entry.size) == ssize_t(entry.size), "The disk is full.");
    }
  };
  touch_memory_once(2 * total);
  std::puts("1 GiB in tensors of 4 MiB, from the GPU to new files in the page cache, GB/s");
  for (size_t count : {shards, size_t{1}}) {
    const auto time = in_turns(3,
                               {[&] { return into_new_files(bench, count, O_WRONLY, plain); },
                                [&] { return into_new_files(bench, count, O_RDWR, ours); },
                                [&] { return into_new_files(bench, count, O_WRONLY, ours); }},
                               false);
    std::printf("  %-8s cuMemcpy and write %.1f  pinned_write_files, O_RDWR %4.1f (%.2fx)  O_WRONLY %4.1f (%.2fx)\n",
                name_of(count), rate(time[0]), rate(time[1]), time[0] / time[1], rate(time[2]), time[0] / time[2]);
  }
}
