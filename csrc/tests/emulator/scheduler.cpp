#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>

#include "sanitizer.h"

namespace emulator {
namespace {

constexpr int kLanes = 32;
constexpr size_t kStackBytes = 64 * 1024;
constexpr char kBarrier[] = "bar.sync", kExit[] = "exit";

struct Context {
  ucontext_t registers;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Fiber {
  Context context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  ThreadState state;
  const char* stopped_at = nullptr;
  int exchanges = 0;
};

// Two tables in turn: an early lane fills the next while a late one still reads the last.
using Mailboxes = std::array<std::array<Operands, kLanes>, 2>;

Order order = Order::kForward;
Context scheduler;
std::deque<Fiber> fibers;  // kept between blocks, for their stacks
std::vector<Mailboxes> mailboxes;
Fiber* running = nullptr;
const std::function<void()>* body = nullptr;
unsigned char* shared = nullptr;
size_t shared_size = 0;

void switch_context(Context& from, Context& to, bool for_good = false) {
  void* saved = nullptr;
  leave_stack(for_good ? nullptr : &saved, to.stack, to.stack_bytes);
  swapcontext(&from.registers, &to.registers);
  enter_stack(saved, nullptr, nullptr);
}

void stop_at(const char* instruction) {
  running->stopped_at = instruction;
  switch_context(running->context, scheduler, instruction == kExit);
}

void fiber_main() {
  enter_stack(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  (*body)();
  const ThreadState& state = running->state;
  const auto in_flight = [](const auto& group) { return !group.empty(); };
  if (in_flight(state.uncommitted) ||
      std::any_of(state.committed.begin(), state.committed.end(), in_flight)) {
    fail("a thread exits with an async copy in flight");
  }
  stop_at(kExit);
}

void start(Fiber& fiber, unsigned thread, Index block) {
  fiber.state = {Index(thread, 0), block, {}, {}};
  fiber.exchanges = 0;
  fiber.context.stack = fiber.stack.get();
  fiber.context.stack_bytes = kStackBytes;
  allow_access(fiber.stack.get(), kStackBytes);  // the last fiber here never unwound
  ucontext_t& registers = fiber.context.registers;
  getcontext(&registers);
  registers.uc_stack.ss_sp = fiber.stack.get();
  registers.uc_stack.ss_size = kStackBytes;
  makecontext(&registers, fiber_main, 0);
  registers.uc_stack = {};  // or ASan clears this stack's shadow at every switch
}

std::vector<int> in_order(int count) {
  static std::mt19937 random;
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::kReverse) std::reverse(indices.begin(), indices.end());
  if (order == Order::kShuffled) std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

// Runs a warp up to a block-wide barrier or its end, and says which.
const char* run_warp(int warp) {
  const std::vector<int> lanes = in_order(kLanes);
  while (true) {
    const char* reached = nullptr;
    for (const int lane : lanes) {
      running = &fibers[warp * kLanes + lane];
      switch_context(scheduler, running->context);
      if (reached && std::strcmp(reached, running->stopped_at)) {
        fail("the lanes of a warp diverge at a collective");
      }
      reached = running->stopped_at;
    }
    if (reached == kBarrier || reached == kExit) return reached;
  }
}

void run_block(Index block, int threads) {
  std::memset(shared, 0xff, shared_size);  // NaN in every floating-point type
  for (int thread = 0; thread < threads; ++thread) start(fibers[thread], thread, block);
  for (const char* reached = nullptr; reached != kExit;) {
    reached = nullptr;
    for (const int warp : in_order(threads / kLanes)) {
      const char* stop = run_warp(warp);
      if (reached && reached != stop) fail("a warp exits while another waits at a barrier");
      reached = stop;
    }
  }
}

}  // namespace

void set_order(Order new_order) { order = new_order; }

void run_grid(Index grid, int threads, int shared_bytes, const std::function<void()>& kernel) {
  if (threads <= 0 || threads % kLanes) fail("a block must be whole warps");
  if (grid.x == 0 || grid.y == 0) fail("the grid is empty");
  const auto memory = std::make_unique<unsigned char[]>(shared_bytes);
  shared = memory.get();
  shared_size = shared_bytes;
  body = &kernel;
  if (fibers.size() < static_cast<size_t>(threads)) fibers.resize(threads);
  mailboxes.resize(threads / kLanes);
  for (const int block : in_order(grid.x * grid.y)) {
    run_block(Index(block % grid.x, block / grid.x), threads);
  }
}

ThreadState& current() { return running->state; }
unsigned char* shared_bytes() { return shared; }

bool is_shared(const void* pointer, size_t bytes) {
  const auto* first = static_cast<const unsigned char*>(pointer);
  return first >= shared && first + bytes <= shared + shared_size;
}

void fail(const char* reason) {
  std::fprintf(stderr, "emulator: %s\n", reason);
  std::_Exit(1);  // exit() on a fiber's stack hangs ASan
}

void block_barrier() { stop_at(kBarrier); }

const std::array<Operands, 32>& exchange(const char* instruction, const Operands& own) {
  const unsigned thread = running->state.thread.x;
  auto& table = mailboxes[thread / kLanes][running->exchanges++ % 2];
  table[thread % kLanes] = own;
  stop_at(instruction);
  return table;
}

}  // namespace emulator
