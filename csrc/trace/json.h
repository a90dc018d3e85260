#pragma once

#include <functional>
#include <string>
#include <vector>

#include "channel/record.h"

// Records as JSON, for the files and for Channel.pending() and history() alike.
namespace shm_tensor::trace {

// Of the files. A new column or key needs no new version, since readers look them up by name.
constexpr int kFormatVersion = 1;

// A JSON list of the names of a row's cells.
extern const char* const kColumns;

// Gives the dtypes their names, by their number. Call it once, before anything is written.
void name_dtypes(std::vector<std::string> names);

std::string quote(const std::string& text);
// Nanoseconds since the epoch.
std::int64_t wall_clock_now();
// A JSON list with a row for each record.
std::string rows(const std::vector<Record>& records);

}  // namespace shm_tensor::trace
