#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "core/ops/collectives.h"
#include "scheduler/lowering/constant_keys.h"
#include "scheduler/lowering/plan_passes.h"
#include "scheduler/lowering/storage.h"

namespace sluice {
namespace {

using plan::Buffer;
using plan::Instruction;

// A batch is loaded, and outputs are read, while the step beside them computes.
constexpr int kEdgeSlots = 2;
// The kernels go on while this many sends or reduce-scatters are under way, and hold the memory that they
// read.
constexpr size_t kOpenSends = 2;

Instruction::Kind KindOf(const OpDef& collective) {
  if (&collective == &ops::kAllReduce) return Instruction::ALL_REDUCE;
  if (&collective == &ops::kAllGather) return Instruction::ALL_GATHER;
  return &collective == &ops::kReduceScatter ? Instruction::REDUCE_SCATTER : Instruction::EXCHANGE;
}

// Collects instructions into actors, and connects each actor to the writers of what it reads.
class CycleBuilder {
 public:
  CycleBuilder(const Plan& plan, plan::Cycle& cycle) : plan_(plan), cycle_(cycle) {}

  // An instruction that is an actor by itself.
  void AddActor(const std::string& name, plan::Lane lane, Instruction instruction) {
    Open(name, lane);
    Append(std::move(instruction));
  }

  // It waits for the kernels before it, since it may be given their memory.
  void AddCollective(Instruction instruction) {
    if (task_ < 0) OpenTask("start");
    const std::string name = instruction.op();
    AddActor(name, plan::COLLECTIVES, std::move(instruction));
    WaitFor(task_);
    collective_ = cycle_.actors_size() - 1;
    const Instruction& added = last().instructions(0);
    for (const plan::Operand& input : added.inputs()) {
      if (const int64_t variable = VariableIn(input); variable >= 0)
        variable_senders_[variable] = collective_;
    }
    if (added.outputs().empty() || added.kind() == Instruction::REDUCE_SCATTER) sends_.push_back(collective_);
  }

  void AddKernel(Role role, Instruction instruction) {
    // A task waits only at its start, so one that needs a new collective to be over must start here.
    const int needed = CollectiveNeededBy(instruction);
    if (task_ < 0 || task_ != cycle_.actors_size() - 1 || needed > awaited_collective_) OpenTask("");
    Await(needed);
    roles_.insert(role);
    Append(std::move(instruction));
    NameTask();
  }

  // So that the next step's kernels find all memory free.
  void AwaitCollectives() {
    if (collective_ == awaited_collective_) return;
    OpenTask("end");
    Await(collective_);
  }

  // Adds the consumer, and makes it wait for all the other actors, so that its firing ends the step.
  void Finish(const std::string& name, Instruction consume) {
    consume.set_kind(Instruction::CONSUME);
    consume.set_op("consume");
    AddActor(name, plan::CONSUMER, std::move(consume));
    std::set<int> read;
    for (const plan::Actor& actor : cycle_.actors())
      read.insert(actor.producers().begin(), actor.producers().end());
    for (int actor = 0; actor + 1 < cycle_.actors_size(); ++actor) {
      if (!read.contains(actor)) last().add_producers(actor);
    }
    for (const plan::Actor& actor : cycle_.actors()) {
      if (!AtEdge(actor.lane())) continue;
      for (const int producer : actor.producers()) cycle_.mutable_actors(producer)->set_slots(kEdgeSlots);
    }
  }

 private:
  static bool AtEdge(plan::Lane lane) { return lane != plan::COMPUTE && lane != plan::COLLECTIVES; }

  plan::Actor& last() { return *cycle_.mutable_actors()->rbegin(); }

  int WriterOf(int buffer) const { return buffer < std::ssize(writers_) ? writers_[buffer] : -1; }

  void Open(const std::string& name, plan::Lane lane) {
    plan::Actor& actor = *cycle_.add_actors();
    actor.set_name(name);
    actor.set_lane(lane);
    actor.set_slots(AtEdge(lane) ? kEdgeSlots : 1);
  }

  void OpenTask(const std::string& name) {
    Open(name, plan::COMPUTE);
    task_ = cycle_.actors_size() - 1;
    roles_ = {};
  }

  void WaitFor(int actor) {
    if (std::ranges::count(last().producers(), actor) == 0) last().add_producers(actor);
  }

  void Await(int collective) {
    if (collective > awaited_collective_) WaitFor(awaited_collective_ = collective);
  }

  int64_t VariableIn(const plan::Operand& operand) const {
    const Buffer& buffer = plan_.buffers(operand.buffer());
    return buffer.space() == Buffer::VARIABLE ? buffer.offset() : -1;
  }

  int CollectiveNeededBy(const Instruction& kernel) const {
    int needed = sends_.size() > kOpenSends ? sends_[sends_.size() - kOpenSends - 1] : -1;
    for (const plan::Operand& input : kernel.inputs()) {
      const int writer = WriterOf(input.buffer());
      if (writer >= 0 && cycle_.actors(writer).lane() == plan::COLLECTIVES) needed = std::max(needed, writer);
    }
    for (const plan::Operand& output : kernel.outputs()) {
      if (const auto sender = variable_senders_.find(VariableIn(output)); sender != variable_senders_.end())
        needed = std::max(needed, sender->second);
    }
    return needed;
  }

  void NameTask() {
    constexpr std::string_view kRoles[] = {"forward", "backward", "update"};
    std::string name;
    for (const Role role : roles_)
      absl::StrAppend(&name, name.empty() ? "" : "+", kRoles[static_cast<size_t>(role)]);
    last().set_name(name);
  }

  void Append(Instruction instruction) {
    const int self = cycle_.actors_size() - 1;
    for (const plan::Operand& input : instruction.inputs()) {
      const int writer = WriterOf(input.buffer());
      // Its own lane's order covers the rest.
      if (writer >= 0 && cycle_.actors(writer).lane() != last().lane()) WaitFor(writer);
    }
    for (const plan::Operand& output : instruction.outputs()) {
      if (output.buffer() >= std::ssize(writers_)) writers_.resize(output.buffer() + 1, -1);
      writers_[output.buffer()] = self;
    }
    *last().add_instructions() = std::move(instruction);
  }

  const Plan& plan_;
  plan::Cycle& cycle_;
  std::vector<int> writers_;  // For each buffer, an actor of this cycle or -1.
  int task_ = -1;             // The last of each kind so far.
  int collective_ = -1;
  int awaited_collective_ = -1;
  std::vector<int> sends_;
  std::map<int64_t, int> variable_senders_;  // The last collective that reads each variable.
  std::set<Role> roles_;                     // Of the open task.
};

class TaskMaker {
 public:
  TaskMaker(const Graph& graph, const Target& target, Plan& plan)
      : graph_(graph),
        target_(target),
        plan_(plan),
        storage_(graph),
        keys_(ConstantKeys(graph)),
        buffers_(graph.value_count(), -1) {}

  void Run() {
    DeclareState();
    CycleBuilder once(plan_, *plan_.mutable_once());
    CycleBuilder step(plan_, *plan_.mutable_step());
    AddLoading(step);
    const Instruction outputs = DeclareOutputs();
    for (const Node& node : graph_.nodes) AddNode(node.origin.rate == Rate::kOnce ? once : step, node);
    once.AwaitCollectives();
    step.AwaitCollectives();
    if (!plan_.once().actors().empty()) once.Finish("done", {});
    step.Finish("consume", AddCopyOut(step, outputs));
  }

 private:
  int NewBuffer(Buffer::Space space, int64_t bytes, int copies = 1) {
    Buffer& buffer = *plan_.add_buffers();
    buffer.set_space(space);
    buffer.set_bytes(bytes);
    buffer.set_copies(copies);
    return plan_.buffers_size() - 1;
  }

  Buffer& Declare(ValueId value, Buffer::Space space, int copies = 1) {
    buffers_[storage_.root(value)] = NewBuffer(space, graph_.info(value).type.bytes(), copies);
    Buffer& buffer = *plan_.mutable_buffers()->rbegin();
    if (space == Buffer::CONSTANT) buffer.set_key(keys_[value]);
    return buffer;
  }

  plan::Operand OperandOf(ValueId value) const {
    return MakeOperand(buffers_[storage_.root(value)], graph_.info(value).type);
  }

  plan::Operand HostTwinOf(plan::Operand operand) {
    operand.set_buffer(NewBuffer(Buffer::HOST, TypeOf(operand).bytes(), kEdgeSlots));
    return operand;
  }

  void DeclareState() {
    for (const Variable& variable : graph_.variables) {
      const int number = plan_.variables_size();
      plan::Variable& entry = *plan_.add_variables();
      entry.set_name(variable.name);
      Declare(variable.value, Buffer::VARIABLE).set_offset(number);
      *entry.mutable_before() = OperandOf(variable.value);
      if (variable.updated == kNoValue) continue;
      Declare(variable.updated, Buffer::VARIABLE).set_offset(number);
      entry.set_after(OperandOf(variable.updated).buffer());
    }
    for (const auto& [value, tensor] : graph_.constants) {
      Declare(value, Buffer::CONSTANT)
          .set_literal(std::string_view(static_cast<const char*>(tensor.data()), tensor.bytes()));
    }
  }

  void AddLoading(CycleBuilder& step) {
    const bool staged = target_.properties().separate_memory;
    Instruction load;
    load.set_kind(Instruction::LOAD);
    load.set_op("load");
    Instruction copy;
    copy.set_kind(Instruction::COPY);
    copy.set_op("copy");
    for (const GraphInput& input : graph_.inputs) {
      if (std::ranges::count(plan_.inputs(), input.name) == 0) plan_.add_inputs(input.name);
      Declare(input.value, Buffer::ARENA, kEdgeSlots);
      const plan::Operand& on_device = *copy.add_outputs() = OperandOf(input.value);
      *load.add_outputs() = *copy.add_inputs() = staged ? HostTwinOf(on_device) : on_device;
    }
    step.AddActor("load", plan::LOADER, std::move(load));
    if (staged && !graph_.inputs.empty()) step.AddActor("copy in", plan::COPY_IN, std::move(copy));
  }

  // Returns an instruction that reads them all.
  Instruction DeclareOutputs() {
    Instruction reader;
    for (const GraphOutput& output : graph_.outputs) {
      plan_.add_outputs(output.name);
      Declare(output.value, Buffer::ARENA, kEdgeSlots);
      *reader.add_inputs() = OperandOf(output.value);
    }
    return reader;
  }

  // Returns an instruction that reads the outputs on the host.
  Instruction AddCopyOut(CycleBuilder& step, Instruction reader) {
    if (target_.properties().separate_memory && !graph_.outputs.empty()) {
      Instruction copy = reader;
      copy.set_kind(Instruction::COPY);
      copy.set_op("copy");
      for (plan::Operand& input : *reader.mutable_inputs()) *copy.add_outputs() = input = HostTwinOf(input);
      step.AddActor("copy out", plan::COPY_OUT, std::move(copy));
    }
    return reader;
  }

  bool OutlivesItsCycle(const Node& node, ValueId output) const {
    return std::ranges::any_of(storage_.readers(output), [&](int reader) {
      return reader != Graph::kResult && graph_.nodes[reader].origin.rate != node.origin.rate;
    });
  }

  void AddNode(CycleBuilder& cycle, const Node& node) {
    if (node.op->kind == OpKind::kView) return;
    Instruction instruction;
    Attrs attrs = node.attrs;
    if (node.op == &ops::kAllGather) attrs.As<ops::CollectiveAttrs>().weights = node.origin.transient;
    SetOp(instruction, *node.op, attrs);
    instruction.set_origin(ToString(node.origin));
    instruction.set_role(static_cast<plan::Instruction::Role>(node.origin.role));
    for (const ValueId input : node.inputs) *instruction.add_inputs() = OperandOf(input);
    for (const ValueId output : node.outputs) {
      if (buffers_[output] < 0)
        Declare(output, OutlivesItsCycle(node, output) ? Buffer::CONSTANT : Buffer::ARENA);
      *instruction.add_outputs() = OperandOf(output);
    }
    if (node.op->kind == OpKind::kCollective) {
      instruction.set_kind(KindOf(*node.op));
      cycle.AddCollective(std::move(instruction));
      return;
    }
    const int64_t workspace = WritesNothing(instruction) ? 0 : target_.WorkspaceBytes(graph_.SpecOf(node));
    if (workspace > 0) instruction.set_workspace(NewBuffer(Buffer::ARENA, workspace));
    cycle.AddKernel(node.origin.role, std::move(instruction));
  }

  const Graph& graph_;
  const Target& target_;
  Plan& plan_;
  Storage storage_;
  std::vector<uint64_t> keys_;
  std::vector<int> buffers_;  // For each root value.
};

}  // namespace

Plan MakeTasks(const Graph& graph, const Target& target, const Mesh& mesh, int rank) {
  Plan plan;
  plan.set_rank(rank);
  for (size_t axis = 0; axis < kMeshAxes; ++axis) plan.add_mesh(axis == kMicroAxis ? 1 : mesh.size(axis));
  TaskMaker(graph, target, plan).Run();
  return plan;
}

}  // namespace sluice
