// Measures pinned beside the driver's calls, the driver's host pool and PyTorch: bench [--list | ROW...]
#include "measure.hpp"
#include "rows.hpp"
#include "torch_peer.hpp"

#include <cmath>
#include <pinned.h>
#include <unistd.h>

std::vector<double> measure_torch([[maybe_unused]] const std::string &row, size_t count,
                                  [[maybe_unused]] const std::string &settings) {
  std::vector<double> figures(count, NAN);
#ifdef WITH_TORCH
  const std::string program = "/proc/" + std::to_string(getpid()) + "/exe";
  FILE *output = popen(("PYTORCH_CUDA_ALLOC_CONF=" + settings + " " + program + " --torch " + row).c_str(), "r");
  for (double &figure : figures)
    if (!output || std::fscanf(output, "%lf", &figure) != 1) figure = NAN;
  if (output) pclose(output);
#endif
  return figures;
}

int main(int count, char **arguments) {
  const std::vector<std::string> wanted(arguments + 1, arguments + count);
  if (wanted == std::vector<std::string>{"--list"}) {
    for (auto [name, run] : rows) std::puts(name);
    return 0;
  }
  if (!cu::use_gpu() || cu::symbol("sim_count")) {
    std::fputs("The benchmark needs a real GPU.\n", stderr);
    return 1;
  }
#ifdef WITH_TORCH
  if (wanted.size() == 2 && wanted[0] == "--torch") {
    for (double figure : measure_torch_here(wanted[1])) std::printf("%g\n", figure);
    std::fflush(stdout);
    std::_Exit(0);
  }
#endif
  for (const std::string &name : wanted)
    if (std::none_of(rows.begin(), rows.end(), [&](auto row) { return name == row.first; })) {
      std::fprintf(stderr, "There is no row \"%s\"; --list names them.\n", name.c_str());
      return 2;
    }

  char gpu[128];
  int driver = 0;
  CU(DeviceGetName(gpu, sizeof gpu, 0));
  CU(DriverGetVersion(&driver));
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  std::printf("pinned %s on %s, CUDA %d.%d, %u CPUs\n", pinned_version_string(), gpu, driver / 1000, driver % 1000 / 10,
              std::thread::hardware_concurrency());
  for (auto [name, run] : rows)
    if (wanted.empty() || std::count(wanted.begin(), wanted.end(), name)) run();
}
