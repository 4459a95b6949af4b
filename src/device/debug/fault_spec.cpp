#include "device/debug/fault_spec.hpp"

#include <algorithm>
#include <charconv>
#include <set>

#include "base/concat.hpp"
#include "base/try.hpp"

namespace verbena::device::faults {
namespace {

enum class Value { kNone, kTime, kOptionalTime, kRate, kSize, kStatus };

constexpr unsigned kPosted = kSend | kWrite | kRead | kAtomic;
constexpr unsigned kPackets = kPosted | kAcknowledgement | kManagement;

struct Form {
  std::string_view name;
  Kind kind;
  Value value;
  unsigned usual_operations;
  unsigned possible_operations = usual_operations;
};

constexpr auto kForms = std::to_array<Form>({
    {"cut", Kind::kCut, Value::kNone, kPosted},
    {"silence", Kind::kSilence, Value::kNone, kPosted},
    {"port-down", Kind::kPortDown, Value::kNone, kPosted},
    {"delay", Kind::kDelay, Value::kTime, kPosted},
    {"jitter", Kind::kJitter, Value::kTime, kPosted},
    {"bandwidth", Kind::kBandwidth, Value::kRate, kPosted},
    {"fail", Kind::kFail, Value::kStatus, kPosted, kPosted | kReceive},
    {"rnr", Kind::kRnr, Value::kNone, kReceive},
    {"lose", Kind::kLose, Value::kNone, kPackets, kPackets | kReceive},
    {"reorder", Kind::kReorder, Value::kNone, kPackets},
    {"duplicate", Kind::kDuplicate, Value::kNone, kPackets},
    {"corrupt", Kind::kCorrupt, Value::kNone, kPackets},
    {"late-completion", Kind::kLateCompletion, Value::kOptionalTime, kSend, kPosted},
    {"reg-fail", Kind::kRegistration, Value::kNone, kRegister},
    {"memlock", Kind::kMemlock, Value::kSize, kRegister},
    {"reject", Kind::kReject, Value::kNone, kConnect},
    {"unreachable", Kind::kUnreachable, Value::kNone, kConnect},
    {"connect-timeout", Kind::kConnectTimeout, Value::kOptionalTime, kConnect},
    {"no-timewait", Kind::kNoTimewait, Value::kNone, kDisconnect},
});

template <class T>
struct Word {
  std::string_view name;
  T meaning;
};

constexpr auto kOperations = std::to_array<Word<Operation>>({{"send", kSend},
                                                             {"write", kWrite},
                                                             {"read", kRead},
                                                             {"atomic", kAtomic},
                                                             {"recv", kReceive},
                                                             {"ack", kAcknowledgement},
                                                             {"cm", kManagement}});

constexpr auto kStatuses = std::to_array<Word<ibv_wc_status>>({
    {"loc-len-err", IBV_WC_LOC_LEN_ERR},
    {"loc-qp-op-err", IBV_WC_LOC_QP_OP_ERR},
    {"loc-prot-err", IBV_WC_LOC_PROT_ERR},
    {"fatal-err", IBV_WC_FATAL_ERR},
    {"general-err", IBV_WC_GENERAL_ERR},
    {"bad-resp-err", IBV_WC_BAD_RESP_ERR},
    {"rem-inv-req-err", IBV_WC_REM_INV_REQ_ERR},
    {"rem-access-err", IBV_WC_REM_ACCESS_ERR},
    {"rem-op-err", IBV_WC_REM_OP_ERR},
    {"retry-exc-err", IBV_WC_RETRY_EXC_ERR},
    {"rnr-retry-exc-err", IBV_WC_RNR_RETRY_EXC_ERR},
});

enum class Condition {
  kOn,
  kQueuePair,
  kNth,
  kEvery,
  kAfter,
  kProbability,
  kFor,
  kTimes,
  kProcess,
  kRank
};

constexpr auto kConditions = std::to_array<Word<Condition>>({{"on", Condition::kOn},
                                                             {"qp", Condition::kQueuePair},
                                                             {"nth", Condition::kNth},
                                                             {"every", Condition::kEvery},
                                                             {"after", Condition::kAfter},
                                                             {"p", Condition::kProbability},
                                                             {"for", Condition::kFor},
                                                             {"times", Condition::kTimes},
                                                             {"process", Condition::kProcess},
                                                             {"rank", Condition::kRank}});

template <class Table>
Parsed<typename Table::value_type> look_up(const Table& table, std::string_view word,
                                           std::string_view what) {
  std::string choices;
  for (const auto& entry : table) {
    if (entry.name == word) return entry;
    choices += concat(choices.empty() ? "" : ", ", entry.name);
  }
  return mistake(concat("'", word, "' is no ", what, "; choose from ", choices));
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find_first_of(separators), text.size());
    if (end != 0) parts.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

template <class T>
std::optional<T> number_in(std::string_view text) {
  T number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

Parsed<std::uint64_t> parse_count(std::string_view text) {
  const std::uint64_t count = number_in<std::uint32_t>(text).value_or(0);
  if (count == 0) return mistake(concat("'", text, "' is not a count from 1 to 4294967295"));
  return count;
}

Parsed<double> parse_probability(std::string_view text) {
  const bool is_percent = text.ends_with('%');
  const double value = number_in<double>(text.substr(0, text.size() - is_percent)).value_or(-1) /
                       (is_percent ? 100 : 1);
  if (value >= 0 && value <= 1) return value;
  return mistake(concat("'", text, "' is not a probability such as 0.01 or 1%"));
}

// Takes the name that programs print, too: IBV_WC_LOC_LEN_ERR.
Parsed<ibv_wc_status> parse_status(std::string_view text) {
  std::string name(text.starts_with("IBV_WC_") ? text.substr(7) : text);
  for (char& letter : name) {
    letter = letter == '_' ? '-' : static_cast<char>(std::tolower(letter & 0xff));
  }
  return VERBENA_TRY(look_up(kStatuses, name, "status")).meaning;
}

Parsed<void> take_value(Fault& fault, const Form& form, std::optional<std::string_view> text) {
  if (form.value == Value::kNone && text) return mistake(concat("'", form.name, "' has no value"));
  if (form.value == Value::kNone || (form.value == Value::kOptionalTime && !text)) return {};
  const std::string_view value = text.value_or("");
  if (form.value == Value::kStatus) {
    fault.status = VERBENA_TRY(parse_status(value));
  } else if (form.value == Value::kSize) {
    fault.bytes = VERBENA_TRY(parse_size(value));
  } else if (form.value == Value::kRate) {
    fault.bytes = VERBENA_TRY(parse_rate(value));
    if (fault.bytes < 1024) return mistake("a bandwidth is at least 1K; for none, use silence");
  } else {
    fault.time = VERBENA_TRY(parse_time(value));
  }
  return {};
}

Parsed<void> take_operations(Fault& fault, const Form& form, std::string_view text) {
  fault.operations = 0;
  for (const std::string_view word : split(text, "+")) {
    const unsigned operation = VERBENA_TRY(look_up(kOperations, word, "operation")).meaning;
    if ((operation & form.possible_operations) == 0) {
      return mistake(concat("'", form.name, "' cannot happen on '", word, "'"));
    }
    fault.operations |= operation;
  }
  if (fault.operations == 0) return look_up(kOperations, text, "operation").map([](auto) {});
  return {};
}

Parsed<void> take_condition(Fault& fault, const Form& form, Condition condition,
                            std::string_view value) {
  const auto store = [](auto& field, auto parsed) {
    return parsed.map([&](auto result) { field = result; });
  };
  switch (condition) {
    case Condition::kOn:
      return take_operations(fault, form, value);
    case Condition::kQueuePair:
      if (form.usual_operations >= kRegister) {
        return mistake(concat("'", form.name, "' belongs to no queue pair; leave 'qp' out"));
      }
      return store(fault.queue_pair, parse_count(value));
    case Condition::kNth:
      return store(fault.nth, parse_count(value));
    case Condition::kEvery:
      return store(fault.every, parse_count(value));
    case Condition::kTimes:
      return store(fault.times, parse_count(value));
    case Condition::kProcess:
      if (value.empty() || value.find('/') != std::string_view::npos) {
        return mistake("give the name of a program, without its folder");
      }
      fault.process = value;
      return {};
    case Condition::kRank:
      fault.rank = number_in<std::uint32_t>(value);
      if (!fault.rank) return mistake(concat("'", value, "' is not a rank, which counts from 0"));
      return {};
    case Condition::kProbability:
      return store(fault.probability, parse_probability(value));
    case Condition::kFor:
      if (form.kind == Kind::kCut) return mistake("a cut is for good; use silence or port-down");
      return store(fault.length, parse_time(value));
    case Condition::kAfter:
      // "10m" is a size.
      if (value.ends_with('s') || value.ends_with("min") || value.ends_with('h')) {
        return store(fault.after_time, parse_time(value));
      }
      return store(fault.after_bytes, parse_size(value));
  }
  return {};
}

Parsed<Fault> parse_fault(const std::vector<std::string_view>& words) {
  Fault fault;
  Form form{};
  std::set<Condition> seen;
  for (const std::string_view word : words) {
    const std::string_view name = word.substr(0, word.find('='));
    const auto value = name == word ? std::nullopt : std::optional(word.substr(name.size() + 1));
    Parsed<void> taken;
    if (fault.text.empty()) {
      form = VERBENA_TRY(look_up(kForms, name, "fault"));
      fault.kind = form.kind;
      fault.operations = form.usual_operations;
      taken = take_value(fault, form, value);
    } else {
      const Condition condition = VERBENA_TRY(look_up(kConditions, name, "condition")).meaning;
      if (!seen.insert(condition).second) return mistake(concat("'", name, "' is given twice"));
      taken = take_condition(fault, form, condition, value.value_or(""));
    }
    if (!taken) return mistake(concat("at '", word, "', ", taken.error().message));
    fault.text += concat(fault.text.empty() ? "" : ",", word);
  }
  if (fault.operations == kReceive && fault.has_remote_status()) {
    return mistake("a receive can fail only with a local status, such as loc-len-err");
  }
  return fault;
}

}  // namespace

Parsed<std::vector<Fault>> parse_faults(std::string_view text) {
  std::vector<Fault> faults;
  for (const std::string_view spec : split(text, ";\n")) {
    const std::vector<std::string_view> words = split(spec, ", \t\r");
    if (words.empty()) continue;
    if (faults.size() == kMaxFaults) return mistake(concat("at most ", kMaxFaults, " are allowed"));
    faults.push_back(VERBENA_TRY(parse_fault(words)));
  }
  if (faults.empty()) return tl::unexpected(look_up(kForms, "", "fault").error());
  return faults;
}

Parsed<std::uint64_t> parse_seed(std::string_view text) {
  if (const auto seed = number_in<std::uint64_t>(text)) return *seed;
  return mistake(concat("'", text, "' is not a whole number below 2^64"));
}

}  // namespace verbena::device::faults
