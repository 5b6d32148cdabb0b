// A job's model and its loss, as one model function.
#include <algorithm>

#include "job/nn/figures.h"
#include "job/ops.h"
#include "job/record/recorder.h"
#include "job/setup/objective.h"
#include "job/setup/wiring.h"

namespace sluice {
namespace {

// "loss/dice", or with its place if there are several of the kind: "loss/2_dice".
std::string NameOfPart(const config::Job& job, int index) {
  const config::LossTerm& term = job.loss(index);
  const bool alone = std::ranges::count(job.loss(), term.kind(), &config::LossTerm::kind) == 1;
  return absl::StrCat(kLossPart, alone ? "" : absl::StrCat(index, "_"), KindName(term));
}

// The first term that has a figure gives it.
Outputs Summed(const config::Job& job, std::vector<Outputs> terms, const Outputs& of_model, bool training) {
  for (int i = 0; i < job.loss_size(); ++i) {
    if (job.loss(i).weight() != 1) terms[i][kLoss] = terms[i][kLoss] * job.loss(i).weight();
  }
  const std::string own_count = absl::StrCat(kLoss, kCountSuffix);
  Outputs all;
  for (int i = 0; Outputs& term : terms) {
    const Value loss = term.extract(kLoss).mapped();
    all[kLoss] = i == 0 ? loss : all[kLoss] + loss;
    const std::string part = terms.size() == 1 && !of_model.contains(kBalance) ? kLoss : NameOfPart(job, i);
    all[part] = loss;
    ++i;
    if (training) continue;
    if (const auto count = term.find(term.contains(own_count) ? own_count : kCount); count != term.end())
      all[part + kCountSuffix] = count->second;
    term.erase(own_count);
    if (all.contains(kCorrect) || term.empty()) continue;
    for (const auto& [name, value] : term) all[name] = value;
  }
  if (of_model.contains(kBalance)) all[kLoss] = all[kLoss] + (all[kBalance] = of_model.at(kBalance));
  if (of_model.contains(kExpertLoad) && training) all[kExpertLoad] = of_model.at(kExpertLoad);
  return all;
}

}  // namespace

Model Wiring::WithLoss(const JobFile& file, const JobModel& model) const {
  std::set<std::string> logits;
  for (const Term& term : terms) {
    if (ObjectiveOf(*term.keys).targets.labels) logits.insert(term.output);
  }
  const bool language = model.traits().language ||
                        (model.traits().head.empty() &&
                         SourceKindOf(file.job.data().train()).content == SourceKind::Content::kSequences);
  return [model, &job = file.job, columns = inputs, terms = terms, logits, language](const Scope& scope,
                                                                                     const Inputs& given) {
    std::map<std::string, Value> values;
    for (const Family::Port& port : model.traits().inputs)
      values[port.name] = Cast(given[columns.at(port.name)], port.dtype);
    for (const Family::Port& port : model.traits().optional_inputs) {
      if (columns.contains(port.name)) values[port.name] = given[port.name];
    }
    Outputs outputs = model.family().Forward(scope, values, logits);
    std::vector<Outputs> measured;
    for (const Term& term : terms) {
      const Objective::Targets takes = ObjectiveOf(*term.keys).targets;
      Value output = Cast(outputs[term.output], DType::kF32);
      const auto port = std::ranges::find(model.traits().outputs, term.output, &Family::Port::name);
      // Another term has turned its probabilities into logarithms.
      if (!takes.labels && logits.contains(term.output) &&
          port->meaning == OnnxModel::Meaning::kProbabilities)
        output = Exp(output);
      Value target = term.target.empty() ? Value() : given[term.target];
      if (term.one_channel) {
        Shape shape = target.shape();
        shape.insert(shape.begin() + 1, 1);
        output = Reshape(output, shape);
        target = Reshape(target, shape);
      }
      Outputs& own = measured.emplace_back(
          ObjectiveOf(*term.keys)
              .measure({scope, *term.keys, output, target, term.class_axis, job.label_smoothing()}));
      if (language && term.keys->kind() == config::LossTerm::CROSS_ENTROPY &&
          term.keys->class_weights().empty())
        own[kLogPerplexity] = own[kLoss];
    }
    return Summed(job, std::move(measured), outputs, Recorder::At(scope).differentiates());
  };
}

}  // namespace sluice
