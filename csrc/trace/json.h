#pragma once

#include <functional>
#include <string>
#include <vector>

#include "channel/record.h"

// Formats records as JSON, both for the files and for Channel.pending() and history().
namespace shm_tensor::trace {

// The files' version. A new column or key needs no new one, since readers look them up by name.
constexpr int kFormatVersion = 1;

// A JSON list of the names of a row's cells.
extern const char* const kColumns;

// Sets the dtypes' names, indexed by their numbers. Call it once, before anything is written.
void name_dtypes(std::vector<std::string> names);

std::string quote(const std::string& text);
// Returns nanoseconds since the epoch.
std::int64_t wall_clock_now();
// Returns a JSON list with a row for each record.
std::string rows(const std::vector<Record>& records);

}  // namespace shm_tensor::trace
