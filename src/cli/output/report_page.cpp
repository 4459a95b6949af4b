#include "cli/output/report_page.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "base/text.hpp"
#include "cli/output/chart.hpp"
#include "cli/output/json.hpp"

namespace verbena::cli {
namespace {

using std::chrono::nanoseconds;
using Seconds = std::chrono::duration<double>;

constexpr std::size_t kMostPoints = 512;
constexpr std::size_t kMostLabelledRounds = 8;  // With more, their sizes would overlap.

constexpr const char* kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Verbena migration</title>
<style>
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 820px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.05em; margin: 1.6em 0 .4em }
dl { display: grid; grid-template-columns: repeat(auto-fill, minmax(11em, 1fr)); gap: .8em }
dt, text { opacity: .7; font-size: 12px; fill: currentColor } dd { margin: 0; font-weight: 600 }
path { stroke: currentColor; opacity: .2 }
.error { border-left: 4px solid #d1242f; padding-left: .8em; overflow-wrap: anywhere }
.phases { display: flex; height: 26px } .phases * { min-width: 2px }
.key { display: inline-block; margin: .5em 1.4em 0 0 } .key i { padding: 0 .5em; margin-right: .4em }
.setup { background: #8c959f } .precopy { background: #8250df; fill: #8250df }
.handover { background: #d1242f } .postcopy { background: #1a9f8f; fill: #1a9f8f }
</style>
)";

std::string rate_text(double rate) { return size_text(rate) + "/s"; }

std::string figures(const Outcome& outcome) {
  const Report& report = outcome.report;
  std::string list;
  const auto add = [&](std::string_view name, const std::string& value) {
    list += fmt::format("<div><dt>{}<dd>{}</div>", name, html_escaped(value));
  };
  add("Total", time_text(report.total));
  add("Moved", size_text(report.bytes.total()));
  if (report.bytes.saved != 0) add("Saved by compression", size_text(report.bytes.saved));
  if (!outcome.is_stream) {
    add("Pause", time_text(report.downtime));
    add("Pages", fmt::format("{} with data, {} zero", report.pages.normal, report.pages.zero));
    add("Mode",
        fmt::format("{}, {} round{}", report.mode == Mode::kPostcopy ? "postcopy" : "precopy",
                    report.rounds, report.rounds == 1 ? "" : "s"));
  }
  if (!report.device.empty()) add("Device", fmt::format("{}, {} link", report.device, report.link));
  add("Security", name_of(report.security));
  if (report.reconnections != 0) add("Reconnections", std::to_string(report.reconnections));
  if (outcome.verified) add("Verified", *outcome.verified ? "every byte" : "no");
  return "<dl>" + list + "</dl>\n";
}

std::string phases(const PhaseTimes& times) {
  std::string bar;
  std::string key;
  for (const auto& [name, time] : {std::pair{"setup", times.setup},
                                   {"precopy", times.precopy},
                                   {"handover", times.handover},
                                   {"postcopy", times.postcopy}}) {
    if (time <= nanoseconds(0)) continue;
    bar += fmt::format(R"(<div class="{}" style="flex: {}"></div>)", name, time.count() / 1000 + 1);
    key += fmt::format(R"(<span class="key"><i class="{0}"></i>{0} {1}</span>)", name,
                       time_text(time));
  }
  return bar.empty() ? "" : R"(<h2>Phases</h2><div class="phases">)" + bar + "</div>" + key + "\n";
}

Chart throughput(const Report& report, Timeline::Points points) {
  std::uint64_t payload = 0;
  for (const Pass& pass : report.history) {
    points[pass.began] = payload;
    points[pass.began + pass.duration] = payload += pass.payload;
  }
  Chart chart{.title = "Throughput",
              .width = Seconds(report.total).count(),
              .height_measure = Measure::kBytesPerSecond};
  if (points.empty() || chart.width <= 0) return chart;
  // Pages land in batches, so a very short stretch would show a rate that never was.
  const nanoseconds shortest = report.total / 100;
  auto from = points.begin();
  for (auto to = std::next(from); to != points.end(); ++to) {
    if (to->first - from->first <= shortest) continue;
    const double rate = static_cast<double>(to->second - std::min(from->second, to->second)) /
                        Seconds(to->first - from->first).count();
    const bool is_postcopy =
        to->first > report.total - report.phases.postcopy && report.mode == Mode::kPostcopy;
    chart.bars.push_back({Seconds(from->first).count(), Seconds(to->first).count(), rate,
                          is_postcopy ? "postcopy" : "precopy", rate_text(rate)});
    from = to;
  }
  chart.labels = ticks_within(chart.width, Measure::kSeconds);
  return chart;
}

Chart dirty_memory(const Report& report) {
  const std::size_t count = report.history.size();
  Chart chart{.title = "Dirty memory by round",
              .width = std::max(static_cast<double>(count), 6.0),
              .height_measure = Measure::kBytes};
  for (std::size_t round = 0; round < count; ++round) {
    const Pass& pass = report.history[round];
    const auto place = static_cast<double>(round);
    const bool is_postcopy = report.mode == Mode::kPostcopy && round + 1 == report.rounds;
    chart.bars.push_back(
        {place + 0.1, place + 0.9, static_cast<double>(pass.dirty),
         is_postcopy ? "postcopy" : "precopy",
         fmt::format("{} in {}", size_text(pass.dirty), time_text(pass.duration))});
    if (count > kMostLabelledRounds) continue;
    chart.labels.push_back({place + 0.5, fmt::format("{}: {}", round + 1, size_text(pass.dirty))});
  }
  if (count <= kMostLabelledRounds) return chart;
  for (const Tick& round : ticks_within(chart.width, Measure::kCount)) {
    if (round.place != 0) chart.labels.push_back({round.place - 0.5, round.text});
  }
  return chart;
}

// Each doubling of the time takes the same width.
Chart fault_latency(const Faults& faults) {
  Chart chart{.title = fmt::format("Fault latency: {} faults, half under {} and 99% under {}",
                                   faults.count(), time_text(faults.percentile(0.5)),
                                   time_text(faults.percentile(0.99))),
              .height_measure = Measure::kCount};
  for (const auto& [below, count] : faults.histogram) {
    const double place = std::log2(std::max(static_cast<double>(below.count()) / 1000, 1.125));
    chart.bars.push_back({place - 0.09, place, static_cast<double>(count), "postcopy",
                          fmt::format("{} under {}", count, time_text(below))});
    chart.width = std::max(chart.width, place + 0.5);
  }
  for (std::int64_t micros = 1; std::log2(micros) < chart.width; micros *= 10) {
    chart.labels.push_back({std::log2(micros), time_text(std::chrono::microseconds(micros))});
  }
  return chart;
}

}  // namespace

void Timeline::add(const Progress& progress) {
  if (updates_++ % stride_ != 0) return;
  points_[progress.elapsed] = progress.payload;
  if (points_.size() < kMostPoints) return;
  std::erase_if(points_, [is_odd = true](const auto&) mutable { return is_odd = !is_odd; });
  stride_ *= 2;
}

std::string page_text(const Outcome& outcome, const Timeline& timeline) {
  const Report& report = outcome.report;
  std::string page = kHead + fmt::format("<h1>Migration: {}</h1>\n", name_of(report.status));
  if (report.error) {
    page +=
        fmt::format("<p class=\"error\">{}</p>\n", html_escaped(printable(report.error->message)));
  }
  if (outcome.is_stream) {
    Timeline::Points points = timeline.points();
    points[{}] = 0;
    points[report.total] = report.bytes.payload;
    return page + figures(outcome) + throughput(report, points).html();
  }
  page += figures(outcome) + phases(report.phases) + throughput(report, timeline.points()).html() +
          dirty_memory(report).html();
  if (!report.faults.histogram.empty()) return page + fault_latency(report.faults).html();
  return page +
         "<h2>Fault latency</h2><p>No wait for a page was measured: that happens only in "
         "postcopy, and QEMU keeps its own to itself.</p>\n";
}

}  // namespace verbena::cli
