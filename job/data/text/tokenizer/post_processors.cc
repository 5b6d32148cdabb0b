#include "job/data/text/tokenizer/steps.h"

namespace sluice::tokenizing {
namespace {

constexpr size_t kMaxFrameIds = 256;

// Its "pair" is for two texts, which Encode does not take.
Frame ReadTemplate(const Setting& step, int64_t largest_id) {
  step.Knows({"single", "pair", "special_tokens"});
  const Setting single = step["single"];
  Frame frame;
  int texts = 0;
  for (const Setting& item : single.Items()) {
    if (!item["Sequence"].IsNull()) {
      if (item["Sequence"]["id"].Text() != "A") item["Sequence"]["id"].Unsupported("A");
      ++texts;
      continue;
    }
    for (const Setting& id : step["special_tokens"][item["SpecialToken"]["id"].Text()]["ids"].Items())
      (texts == 0 ? frame.before : frame.after).push_back(static_cast<int32_t>(id.Number(largest_id)));
    if (frame.before.size() + frame.after.size() > kMaxFrameIds)
      single.Refuse("adds more than ", kMaxFrameIds, " tokens");
  }
  if (texts != 1) single.Refuse("must have the text once, not ", texts, " times");
  return frame;
}

int32_t IdAfterToken(const Setting& setting, int64_t largest_id) {
  const std::vector<Setting> pair = setting.Items();
  if (pair.size() == 2) return static_cast<int32_t>(pair[1].Number(largest_id));
  setting.Refuse("must be a token and its id");
  return kNoId;
}

}  // namespace

Frame ReadPostProcessor(const Setting& post_processor, int64_t largest_id) {
  std::optional<Frame> frame;
  for (const Setting& step : post_processor.Steps("processors")) {
    const std::string type = step["type"].Text();
    if (type == "ByteLevel") {
      CheckByteLevel(step);  // It changes only offsets.
    } else if (type != "TemplateProcessing" && type != "BertProcessing") {
      step["type"].Unsupported("BertProcessing, ByteLevel, TemplateProcessing or Sequence");
    } else if (frame) {
      step.Refuse("is a second step that adds tokens, and only one is supported");
    } else if (type == "TemplateProcessing") {
      frame = ReadTemplate(step, largest_id);
    } else {
      step.Knows({"cls", "sep"});
      frame = Frame{{IdAfterToken(step["cls"], largest_id)}, {IdAfterToken(step["sep"], largest_id)}};
    }
  }
  return frame.value_or(Frame());
}

}  // namespace sluice::tokenizing
