// A qemu plug-in that counts the instructions which an AArch64 program executes. Its one argument is `log=FILE`.
//
// Each time the program reads a clock, a line goes to that file: the clock's number, then the running totals of all
// instructions, of byte dot products and of byte matrix products. The totals are exact while only one thread runs.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

// The part of version 1 of the plug-in interface that is used here. Debian ships no header for it.
struct Block;
struct Instruction;
using SystemCallHook = void(uint64_t plugin, unsigned core, int64_t number, uint64_t, uint64_t, uint64_t, uint64_t,
                            uint64_t, uint64_t, uint64_t, uint64_t);
extern "C" {
size_t qemu_plugin_tb_n_insns(const Block*);
Instruction* qemu_plugin_tb_get_insn(const Block*, size_t index);
const void* qemu_plugin_insn_data(const Instruction*);
void qemu_plugin_register_vcpu_tb_exec_inline(Block*, int operation, void* total, uint64_t amount);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void (*)(uint64_t plugin, Block*));
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, SystemCallHook*);
int qemu_plugin_version = 1;
}

namespace {

constexpr int kAdd = 0;  // QEMU_PLUGIN_INLINE_ADD_U64
constexpr int64_t kClockGettime = 113;

FILE* readings;
uint64_t instructions, dot_products, matrix_products;

// sdot and udot, by vector and by lane.
bool is_dot_product(uint32_t code) { return (code & 0x9f20fc00) == 0x0e009400 || (code & 0x9f00f400) == 0x0f00e000; }

// smmla, ummla and usmmla.
bool is_matrix_product(uint32_t code) { return (code & 0xdfe0f400) == 0x4e80a400; }

// A block has no branch before its end, so one addition counts all of it.
void on_translation(uint64_t, Block* block) {
  const size_t size = qemu_plugin_tb_n_insns(block);
  uint64_t dots = 0, matrices = 0;
  for (size_t i = 0; i < size; ++i) {
    uint32_t code;
    memcpy(&code, qemu_plugin_insn_data(qemu_plugin_tb_get_insn(block, i)), sizeof code);
    if (is_dot_product(code)) ++dots;
    if (is_matrix_product(code)) ++matrices;
  }
  qemu_plugin_register_vcpu_tb_exec_inline(block, kAdd, &instructions, size);
  if (dots) qemu_plugin_register_vcpu_tb_exec_inline(block, kAdd, &dot_products, dots);
  if (matrices) qemu_plugin_register_vcpu_tb_exec_inline(block, kAdd, &matrix_products, matrices);
}

void on_system_call(uint64_t, unsigned, int64_t number, uint64_t clock, uint64_t, uint64_t, uint64_t, uint64_t,
                    uint64_t, uint64_t, uint64_t) {
  if (number != kClockGettime) return;
  fprintf(readings, "%d %" PRIu64 " %" PRIu64 " %" PRIu64 "\n", int(clock), instructions, dot_products,
          matrix_products);
  fflush(readings);
}

}  // namespace

extern "C" int qemu_plugin_install(uint64_t plugin, const void*, int count, char** arguments) {
  if (count != 1 || strncmp(arguments[0], "log=", 4) != 0 || !(readings = fopen(arguments[0] + 4, "a"))) return 1;
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_translation);
  qemu_plugin_register_vcpu_syscall_cb(plugin, on_system_call);
  return 0;
}
