#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cli/output/axis.hpp"

namespace verbena::cli {

// Safe as an element's content, and as an attribute in double quotes.
std::string html_escaped(std::string_view text);

// Bars that stand on a horizontal axis from 0 to `width`.
struct Chart {
  struct Bar {
    double left = 0;
    double right = 0;
    double height = 0;
    std::string style;  // A class of the page's.
    std::string tip;
  };

  std::string title;
  double width = 1;
  std::vector<Bar> bars;
  std::vector<Tick> labels;  // Along that axis.
  Measure height_measure = Measure::kCount;

  // A heading and an SVG element; nothing if there is no bar.
  [[nodiscard]] std::string html() const;
};

}  // namespace verbena::cli
