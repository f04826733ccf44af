// One pass of any cell over whole sequences.
#pragma once

#include "recurrent/program.h"
#include "recurrent/schedule.h"
#include "team.h"

namespace jaxops::recurrent {

// How to share out the work. recurrent.py describes these.
struct Options {
  Index groups, max_team, chunk_steps, block_rows;
};

// The program must have passed `check`.
void run_loop(const ThreadPool& pool, const Program& program, const Sequences& sequences,
              const Options& options);

}  // namespace jaxops::recurrent
