// Jobs on the Hugging Face folders of make_expected.py.
#pragma once

#include "test/job/recipes/recipe.h"

namespace sluice::test {

inline const std::vector<std::string> kDecoders{"llama", "mistral", "qwen2",    "qwen3",
                                                "gpt2",  "mixtral", "qwen3_moe"};

// Its folder has folders/, and a job file for each of them.
class FolderRun : public Recipe {
 protected:
  void SetUp() override;

  static Tensors Expected(const std::string& name) {
    return Must(LoadSafetensors("folders/" + name + ".safetensors"));
  }
  // Each trains, and compares the losses and weights with transformers' or PEFT's.
  void ExpectTuning(const std::string& name, const Keys& keys = {}, int ranks = 1);
  void ExpectLora(const std::string& name, Keys keys = {}, int ranks = 1);
  static void ExpectGreedyText(const std::string& name, const Keys& keys, int ranks = 1);
};

// Copies one of the folders, with a chat template and a tokenizer whose token n is the letter n.
void CopyWithTokenizer(const std::string& from, const std::string& to);

inline std::vector<Generator::Ids> Prompts() {
  Generator::Ids longest(21);
  for (int i = 0; i < 21; ++i) longest[i] = i % 19 + 1;
  return {{3}, {5, 1, 7, 2, 9}, longest};
}
std::vector<Generator::Ids> TextsIn(const Tensor& rows);

}  // namespace sluice::test
