#include "cli/output/chart.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace verbena::cli {
namespace {

// The plotted area, within a picture of 800 by 200.
constexpr double kLeft = 90;
constexpr double kWidth = 670;
constexpr double kBottom = 172;
constexpr double kHeight = 160;

}  // namespace

std::string html_escaped(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    const bool is_special = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    escaped += is_special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return escaped;
}

std::string Chart::html() const {
  if (bars.empty()) return "";
  const std::vector<Tick> levels =
      ticks_covering(std::ranges::max(bars, {}, &Bar::height).height, height_measure);
  const double top = levels.back().place;
  const auto x_of = [this](double place) { return kLeft + kWidth * place / width; };
  std::string svg =
      fmt::format(R"(<h2>{0}</h2><svg viewBox="0 0 800 200" role="img" aria-label="{0}">)",
                  html_escaped(title));
  for (const Tick& level : levels) {
    const double y = kBottom - kHeight * level.place / top;
    svg += fmt::format(
        R"(<path d="M{} {:.1f}h{}"/><text x="{}" y="{:.1f}" text-anchor="end">{}</text>)", kLeft, y,
        kWidth, kLeft - 8, y + 4, html_escaped(level.text));
  }
  for (const Bar& bar : bars) {
    // However small, what happened stays visible.
    const double height = bar.height > 0 ? std::max(kHeight * bar.height / top, 1.5) : 0;
    svg += fmt::format(
        R"(<rect class="{}" x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"><title>{}</title></rect>)",
        bar.style, x_of(bar.left), kBottom - height,
        std::max(x_of(bar.right) - x_of(bar.left), 1.0), height, html_escaped(bar.tip));
  }
  for (const Tick& label : labels) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)",
                       x_of(label.place), kBottom + 20, html_escaped(label.text));
  }
  return svg + "</svg>\n";
}

}  // namespace verbena::cli
