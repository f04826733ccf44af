// What the time loop runs: one pass of a cell, as instructions on columns of buffers.
//
// assembler.py writes programs, and program.py has the same definitions as this file. A buffer has
// a row for each step at hand, and an instruction does the same to each of those rows.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "array.h"

namespace jaxops::recurrent {

// What a buffer is. schedule.h explains positions, slots, rounds and chunks.
enum class Space : std::int32_t {
  kMatrix,    // An argument, which only a product reads.
  kVector,    // An argument with one row, which serves every step.
  kInput,     // An argument by position, which only kLoad reads.
  kOutput,    // A result by position, which only kStore writes.
  kSum,       // A result, which only a sum writes.
  kStart,     // The forward pass's first carry, which only kSumLagged reads.
  kSaved,     // By slot. A result of the forward pass, and an argument of the backward pass.
  kCarry,     // What the last round left. In the backward pass, it is a gradient.
  kNewCarry,  // What this round leaves. It follows its kCarry in the list of buffers.
  kChunk,     // Scratch that lasts for a chunk,
  kRound,     // for one phase of a round,
  kBlock,     // or until the next product.
};
constexpr int kSpaces = int(Space::kBlock) + 1;

// An instruction runs before a chunk's rounds, in each round, or after them.
enum class Phase : std::int32_t { kBefore, kRound, kAfter };

// Those from kFirstElementwise on are listed in operations.cc.
enum Op : std::int32_t {
  kProduct,            // result = a @ matrix b, plus c if there is one.
  kTransposedProduct,  // The same with the transpose of b.
  kSumOuter,           // result = the sum over all steps of the outer product of a and b.
  kSumLagged,          // The same with the last step's a, or with c where a segment starts.
  kLoad,
  kStore,
  kBroadcast,
  kReduceSum,
  kReduceMax,
  kReduceMin,
  kFirstElementwise,
};
constexpr int kMaxSources = 4;

// How many sources an elementwise operation has, or 0 if there is no such operation.
int count_sources(Op op);

// The array of a kMatrix, kInput, kOutput or kSum may have 16 bits. All the others hold floats.
struct Buffer {
  Space space;
  Index width;
  Array array = {};   // Absent for scratch. For kCarry the first value, for kNewCarry the last.
  Matrix reset = {};  // For kCarry and kStart, if present: the reset carry, or its gradient.
};

struct Operand {
  std::int32_t buffer, column;

  explicit operator bool() const { return buffer != -1; }
};

struct Instruction {
  Phase phase;
  Op op;
  Index width;  // The result's, or for a reduction the source's.
  Operand result;
  std::array<Operand, kMaxSources> sources;

  // The team shares a product by columns. It shares any other stretch of instructions by rows.
  bool is_product() const { return op <= kSumLagged; }
  bool is_sum() const { return op == kSumOuter || op == kSumLagged; }
};

struct Program {
  bool is_backward;
  std::vector<Buffer> buffers;
  std::vector<Instruction> instructions;  // In order of phase.
};

// Each decodes a table with a row for each entry, and throws if an entry is out of range.
std::vector<Buffer> read_buffers(View<const std::int32_t> table);
std::vector<Instruction> read_instructions(View<const std::int32_t> table);

// Throws unless the program stays within its buffers, reads only what is there, and writes all its
// results. The buffers must already have their arrays.
void check(const Program& program);

}  // namespace jaxops::recurrent
