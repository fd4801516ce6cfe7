#pragma once

#include <utility>
#include <vector>

// Each row measures us and the peers, and prints the figures and their ratios.
extern const std::vector<std::pair<const char *, void (*)()>> rows;

void large_region();
void pageable_gibibyte();
void every_size();
void cached_file();
void strided_rows();
void copies_in_a_burst();
void on_busy_cpus();
void shared_copier();
void cached_checkpoint();
void uncached_checkpoint();
void saved_checkpoint();
void scattered_blocks();
void blocks_by_number();
void beside_a_product();
void pinning_a_model();
void growth();
void device_pointers();
void busy_streams();
void unbound_threads();
void blocks_of_a_step();
void serving();
void growing_with_a_spare();
void reserving_beside_acquires();
