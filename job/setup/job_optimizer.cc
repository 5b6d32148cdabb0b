#include "job/setup/job_optimizer.h"

#include <algorithm>

#include "core/base/status.h"
#include "job/config/binding.h"
#include "job/nn/figures.h"

namespace sluice {
namespace {

// `chooser` is the job's `optimizer`, or the `group` itself if that has a rule of its own.
absl::StatusOr<Optimizer> RuleFor(const JobFile& file, const config::Section& chooser, const std::string& key,
                                  const config::Optimizer::Group& group) {
  const config::Field& kind =
      *chooser.GetReflection()->GetOneofFieldDescriptor(chooser, chooser.GetDescriptor()->oneof_decl(0));
  const config::Section& keys = chooser.GetReflection()->GetMessage(chooser, &kind);
  // The rule refuses this too, but knows no key to blame.
  if (const auto* sgd = dynamic_cast<const config::Optimizer::Sgd*>(&keys);
      sgd != nullptr && sgd->nesterov() && sgd->momentum() == 0)
    return file.places.Blame(key + ".sgd.nesterov", Invalid("needs a momentum above 0"));
  Optimizer optimizer;
  const auto offer = [&]<typename Rule>(const Rule&) {
    if (kind.name() != Rule::kKey) return;
    auto rule = config::Bind<Rule>(keys);
    if (group.has_weight_decay()) rule.weight_decay = group.weight_decay();
    rule.lr *= group.lr_scale();
    optimizer = rule;
  };
  std::apply([&](const auto&... rules) { (offer(rules), ...); }, StockOptimizers());
  return optimizer;
}

// Cosine or linear, whose least rate is scaled as a group's is.
template <typename Falling, typename Keys>
absl::StatusOr<Schedule> FallingSchedule(const JobFile& file, const Keys& keys, std::string_view name,
                                         int64_t steps, double scale) {
  if (keys.has_total_steps() && keys.total_steps() <= keys.warmup_steps()) {
    return file.places.Blame(
        absl::StrCat("optimizer.schedule.", name, ".total_steps"),
        Invalid("must be above warmup_steps, which is ", keys.warmup_steps(), ", not ", keys.total_steps()));
  }
  // A run may be cut so short that it never leaves the warm-up.
  return Falling{keys.has_total_steps() ? keys.total_steps() : std::max(steps - 1, keys.warmup_steps()) + 1,
                 keys.warmup_steps(), keys.min_lr() * scale};
}

absl::StatusOr<Schedule> ScheduleOf(const JobFile& file, int64_t steps, double scale) {
  const config::Schedule& schedule = file.job.optimizer().schedule();
  if (schedule.has_cosine())
    return FallingSchedule<CosineSchedule>(file, schedule.cosine(), "cosine", steps, scale);
  if (schedule.has_linear())
    return FallingSchedule<LinearSchedule>(file, schedule.linear(), "linear", steps, scale);
  if (schedule.has_step()) return config::Bind<StepSchedule>(schedule.step());
  if (!schedule.has_wsd()) return ConstantSchedule{schedule.constant().warmup_steps()};
  auto wsd = config::Bind<WsdSchedule>(schedule.wsd());
  wsd.min_lr *= scale;
  const int64_t least = wsd.warmup_steps + wsd.decay_steps;
  if (!schedule.wsd().has_total_steps())
    wsd.total_steps = file.job.steps() + file.job.epochs() > 0 ? steps : least;
  if (wsd.total_steps >= least) return wsd;
  return file.places.Blame("optimizer.schedule.wsd",
                           Invalid("its ", wsd.total_steps, " steps have no room for ", wsd.warmup_steps,
                                   " of warm-up and ", wsd.decay_steps, " of decay; see total_steps"));
}

}  // namespace

absl::Status AddOptimizerOf(const JobFile& file, const Family& family, int64_t steps, JobBuilder& builder) {
  const config::Optimizer& keys = file.job.optimizer();
  ASSIGN_OR_RETURN(const Optimizer rest, RuleFor(file, keys, "optimizer", {}));
  ASSIGN_OR_RETURN(const Schedule schedule, ScheduleOf(file, steps, 1));
  builder.Minimize(kLoss, rest, schedule);
  for (int i = 0; const config::Optimizer::Group& group : keys.groups()) {
    const bool own = group.own_case() != config::Optimizer::Group::OWN_NOT_SET;
    ASSIGN_OR_RETURN(const Optimizer rule,
                     RuleFor(file, own ? static_cast<const config::Section&>(group) : keys,
                             absl::StrCat("optimizer.groups[", i++, "]"), group));
    ASSIGN_OR_RETURN(const Schedule scaled, ScheduleOf(file, steps, group.lr_scale()));
    std::vector<std::string> patterns;
    for (const std::string& pattern : group.match()) patterns.push_back(family.OwnPattern(pattern));
    builder.Group(patterns, rule, scaled);
  }
  if (keys.has_clip_norm()) builder.ClipGradients(keys.clip_norm());
  if (keys.has_ema()) builder.Average(keys.ema());
  return absl::OkStatus();
}

}  // namespace sluice
