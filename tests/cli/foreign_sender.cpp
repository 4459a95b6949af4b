// usage: foreign_sender ADDRESS REGION...
// A program other than `verbena send`: it migrates a page for each name, and no state.

#include <cstdio>
#include <vector>

#include "verbena/verbena.hpp"

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  std::vector<std::vector<std::byte>> pages(argc, std::vector(4096, std::byte{1}));
  verbena::Source source{.tracking = verbena::Tracking::kNone};
  for (int i = 2; i < argc; ++i) source.regions.push_back({argv[i], pages[i]});

  const verbena::Report report = verbena::send(source, argv[1]);
  if (report.error) std::fprintf(stderr, "verbena: %s\n", report.error->message.c_str());
  return report.error ? 1 : 0;
}
