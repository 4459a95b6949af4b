#pragma once

#include <functional>
#include <optional>

#include "memory/page_tables.hpp"
#include "memory/region.hpp"

namespace verbena::memory {

// Finds the parts of a region that read as zeros because nothing is there, without touching them:
// reading a hole in shared memory would allocate it. What cannot be told counts as data.
class HoleFinder {
 public:
  HoleFinder();

  // Visits, in order, the pages of `within` that are not wholly in a hole.
  void find_data(const Region& region, PageRun within,
                 const std::function<void(PageRun)>& visit) const;

 private:
  using Visit = std::function<void(ByteRange)>;
  void by_page_tables(const Region& region, ByteRange within, const Visit& visit) const;
  void by_residence(const Region& region, ByteRange within, const Visit& visit) const;

  Expected<PageTables> tables_;
};

}  // namespace verbena::memory
