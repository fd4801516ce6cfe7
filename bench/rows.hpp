#pragma once

#include <utility>
#include <vector>

// Each row measures us and the peers, and prints the figures and their ratios.
extern const std::vector<std::pair<const char *, void (*)()>> rows;
