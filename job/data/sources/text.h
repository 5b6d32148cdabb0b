// The sources `text` and `chat`.
#pragma once

#include <string>
#include <vector>

#include "job/source.h"

namespace sluice {

// Beside kInput and kTarget: of texts and chats, and of labelled texts.
inline constexpr char kPosition[] = "position";
inline constexpr char kMask[] = "mask";

// As sources::Text and sources::Chat. All errors, those of reading too, begin with `label`.
OpenedSource OpenTexts(const std::vector<std::string>& paths, const sources::TextOptions& options,
                       const std::string& label);
OpenedSource OpenChats(const std::vector<std::string>& paths, const sources::TextOptions& options,
                       const std::string& label);

}  // namespace sluice
