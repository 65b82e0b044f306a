#pragma once

#include <span>

#include "backend/step_ops.hpp"
#include "cpu/ops/program.hpp"

// Each adds the stages of an operation, which must outlive the program.
namespace bitkiln::cpu {

// Multiplications of one x by single layers. They share their stages.
void add(Program& program, std::span<const ops::Multiply* const> siblings);
void add_routed(Program& program, const ops::Multiply& op);

void add(Program& program, const ops::MultiplyMixed& op);
void add(Program& program, const ops::Embed& op);
void add(Program& program, const ops::AddAndNorm& op);
void add(Program& program, const ops::Activate& op);
void add(Program& program, const ops::ChooseExperts& op);
void add(Program& program, const ops::Attend& op);
void add(Program& program, const ops::DeltaRule& op);
void add(Program& program, const ops::Advance& op);
void add(Program& program, const ops::Score& op);
void add(Program& program, const ops::Sample& op);

}  // namespace bitkiln::cpu
