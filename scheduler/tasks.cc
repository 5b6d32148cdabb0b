#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "scheduler/constant_keys.h"
#include "scheduler/plan_passes.h"
#include "scheduler/storage.h"

namespace sluice {
namespace {

using plan::Buffer;
using plan::Instruction;

// A batch is loaded, and outputs are read, while the step beside them computes.
constexpr int kEdgeSlots = 2;

// Collects instructions into actors, and connects each actor to the writers of what it reads.
class CycleBuilder {
 public:
  explicit CycleBuilder(plan::Cycle& cycle) : cycle_(cycle) {}

  // An instruction that is an actor by itself.
  void AddActor(const std::string& name, plan::Lane lane, Instruction instruction) {
    Open(name, lane);
    Append(std::move(instruction));
  }

  void AddKernel(Role role, Instruction instruction) {
    // A task waits only at its start, so one that needs a new collective's result must start here.
    int needed = -1;
    for (const plan::Operand& input : instruction.inputs()) {
      const int writer = WriterOf(input.buffer());
      if (writer >= 0 && cycle_.actors(writer).lane() == plan::COLLECTIVES) needed = std::max(needed, writer);
    }
    if (cycle_.actors().empty() || last().lane() != plan::COMPUTE || needed > awaited_collective_) {
      Open("", plan::COMPUTE);
      roles_ = {};
    }
    awaited_collective_ = std::max(awaited_collective_, needed);
    roles_.insert(role);
    Append(std::move(instruction));
    NameTask();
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
      if (writer >= 0 && writer != self && std::ranges::count(last().producers(), writer) == 0)
        last().add_producers(writer);
    }
    for (const plan::Operand& output : instruction.outputs()) {
      if (output.buffer() >= std::ssize(writers_)) writers_.resize(output.buffer() + 1, -1);
      writers_[output.buffer()] = self;
    }
    *last().add_instructions() = std::move(instruction);
  }

  plan::Cycle& cycle_;
  std::vector<int> writers_;  // For each buffer, an actor of this cycle or -1.
  int awaited_collective_ = -1;
  std::set<Role> roles_;  // Of the open task.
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
    CycleBuilder once(*plan_.mutable_once());
    CycleBuilder step(*plan_.mutable_step());
    AddLoading(step);
    const Instruction outputs = DeclareOutputs();
    for (const Node& node : graph_.nodes) AddNode(node.origin.rate == Rate::kOnce ? once : step, node);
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
      plan_.add_inputs(input.name);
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
    instruction.set_op(node.op->name);
    instruction.set_origin(ToString(node.origin));
    SetAttrs(instruction, node.attrs);
    for (const ValueId input : node.inputs) *instruction.add_inputs() = OperandOf(input);
    for (const ValueId output : node.outputs) {
      if (buffers_[output] < 0)
        Declare(output, OutlivesItsCycle(node, output) ? Buffer::CONSTANT : Buffer::ARENA);
      *instruction.add_outputs() = OperandOf(output);
    }
    if (node.op->kind == OpKind::kCollective) {
      instruction.set_kind(Instruction::ALL_REDUCE);
      cycle.AddActor(std::string(node.op->name), plan::COLLECTIVES, std::move(instruction));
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

Plan MakeTasks(const Graph& graph, const Target& target, int rank) {
  Plan plan;
  plan.set_rank(rank);
  TaskMaker(graph, target, plan).Run();
  return plan;
}

}  // namespace sluice
