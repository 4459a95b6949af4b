#pragma once

#include <string>
#include <string_view>

#include "verbena/report.hpp"

// What the user sees: results on standard output, all else on standard error.
// Any thread may call it.
namespace verbena::cli::console {

enum class Colour { kRed = 31, kGreen = 32, kYellow = 33 };

// `text` in colour if `stream` is a terminal and NO_COLOR is not set, else as it is.
std::string painted(std::string_view text, Colour colour, int stream);

// Each prints one line. Control characters in the text are shown as escapes, never obeyed.
void note(std::string_view text);
void success(std::string_view text);
void error(std::string_view text);

// Redraws the progress bar, if there is a terminal. The next line printed replaces it.
void progress(const Progress& progress);

// Prints `text` and a newline on standard output, or else an error. Says whether it could.
bool result(std::string_view text);

}  // namespace verbena::cli::console
