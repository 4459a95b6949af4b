#include "device/debug/fault_spec.hpp"

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

namespace verbena::device::faults {
namespace {

TEST(FaultSpec, AMistakeIsPointedAtWithTheChoices) {
  for (const auto& [text, complaint] : std::vector<std::pair<const char*, const char*>>{
           {"cutt", "'cutt' is no fault; choose from cut, silence"},
           {"cut,nht=1", "'nht' is no condition; choose from on, qp, nth"},
           {"cut,on=wirte", "'wirte' is no operation; choose from send, write"},
           {"cut,on=", "'' is no operation"},
           {"fail=oops", "at 'fail=oops', 'oops' is no status; choose from loc-len-err"},
           {"fail=rem-op-err,on=recv", "only with a local status"},
           {"delay", "at 'delay', '' is not a time"},
           {"delay=5", "with a unit"},
           {"cut=1", "has no value"},
           {"cut,nth=0", "not a count"},
           {"cut,nth=1,nth=2", "given twice"},
           {"cut,for=1s", "use silence"},
           {"lose,p=nan", "not a probability"},
           {"corrupt,on=recv", "cannot happen on 'recv'"},
           {"reject,qp=1", "no queue pair"},
           {"cut,rank=-1", "not a rank"},
           {"cut,process=/bin/rping", "without its folder"},
           {" ;", "is no fault"}}) {
    ASSERT_FALSE(parse_faults(text)) << text;
    EXPECT_THAT(parse_faults(text).error().message, testing::HasSubstr(complaint));
  }
}

RC_GTEST_PROP(FaultSpec, WhatIsAcceptedIsAcceptedAgainAsItIsShown, ()) {
  const std::vector<std::string> starts{"cut", "delay=1ms", "fail=fatal-err",
                                        "rnr", "memlock=",  "x"};
  const std::vector<std::string> pieces{
      ",nth=2", " p=1%",     ",on=send+read", ",after=1s", ",for=2ms",
      ",rank=", ",process=", ";lose",         "=",         ",",
      "9",      "\xff"};
  std::string text = *rc::gen::elementOf(starts);
  for (int i = *rc::gen::inRange(0, 5); i != 0; --i) text += *rc::gen::elementOf(pieces);
  const auto faults = parse_faults(text);
  RC_ASSERT(!(faults.has_value() ? faults->empty() : faults.error().message.empty()));
  for (const Fault& fault : faults.value_or(std::vector<Fault>())) {
    RC_ASSERT(parse_faults(fault.text)->at(0).text == fault.text);
  }
}

}  // namespace
}  // namespace verbena::device::faults
