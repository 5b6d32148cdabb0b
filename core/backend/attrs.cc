#include "core/backend/attrs.h"

#include "glog/logging.h"

namespace sluice {

void* Attrs::Expect(const std::type_info& type) {
  void* const found = type_ == nullptr ? nullptr : type_->find(held_, type);
  CHECK(found != nullptr) << "no " << type.name() << " among the attributes " << ToString(*this);
  return found;
}

const Shape* Attrs::shape() const {
  return type_ == nullptr ? nullptr : type_->shape(const_cast<std::any&>(held_));
}

Attrs Attrs::WithShape(Shape shape) const {
  Attrs copy = *this;
  if (this->shape() != nullptr) *type_->shape(copy.held_) = std::move(shape);
  return copy;
}

// Not by address, since a plug-in has its own copy of each type.
bool Attrs::Holds(const AttrsType* type) const {
  return type == nullptr || type_ == nullptr ? type == type_ : type->id == type_->id;
}

std::string ToString(const Attrs& attrs) {
  return attrs.type_ == nullptr ? "" : attrs.type_->print(attrs.held_);
}

}  // namespace sluice
