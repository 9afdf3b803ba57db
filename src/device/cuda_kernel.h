/* The kernel that scatters from, or gathers into, a staging buffer: thread block i does moves[i].
 *
 * It is PTX of an old version, written out, so that building needs no nvcc and every driver from
 * CUDA 11 on can compile it for its own GPU. */
#ifndef UCM_DEVICE_CUDA_KERNEL_H
#define UCM_DEVICE_CUDA_KERNEL_H

#include <stdint.h>

#define UCM_MOVE_ALIGNMENT 16 /* of all three fields */
#define UCM_MOVE_KERNEL_NAME "ucm_move"

struct ucm_move {
    uint64_t to, from, bytes;
};
_Static_assert(sizeof(struct ucm_move) == 24, "the kernel steps through its table by 24 bytes");

#define UCM_MOVE_KERNEL_PTX                                    \
    ".version 6.0\n"                                           \
    ".target sm_50\n"                                          \
    ".address_size 64\n"                                       \
    ".visible .entry ucm_move(.param .u64 moves) {\n"          \
    "  .reg .pred %done;\n"                                    \
    "  .reg .b32 %n, %a, %b, %c, %d;\n"                        \
    "  .reg .b64 %move, %to, %from, %bytes, %at, %step, %p;\n" \
    "  ld.param.u64 %move, [moves];\n"                         \
    "  cvta.to.global.u64 %move, %move;\n"                     \
    "  mov.u32 %n, %ctaid.x;\n"                                \
    "  mad.wide.u32 %move, %n, 24, %move;\n"                   \
    "  ld.global.u64 %to, [%move];\n"                          \
    "  ld.global.u64 %from, [%move+8];\n"                      \
    "  ld.global.u64 %bytes, [%move+16];\n"                    \
    "  cvta.to.global.u64 %to, %to;\n"                         \
    "  cvta.to.global.u64 %from, %from;\n"                     \
    "  mov.u32 %n, %tid.x;\n"                                  \
    "  mul.wide.u32 %at, %n, 16;\n"                            \
    "  mov.u32 %n, %ntid.x;\n"                                 \
    "  mul.wide.u32 %step, %n, 16;\n"                          \
    "NEXT:\n"                                                  \
    "  setp.ge.u64 %done, %at, %bytes;\n"                      \
    "  @%done ret;\n"                                          \
    "  add.u64 %p, %from, %at;\n"                              \
    "  ld.global.v4.u32 {%a, %b, %c, %d}, [%p];\n"             \
    "  add.u64 %p, %to, %at;\n"                                \
    "  st.global.v4.u32 [%p], {%a, %b, %c, %d};\n"             \
    "  add.u64 %at, %at, %step;\n"                             \
    "  bra NEXT;\n"                                            \
    "}\n"

#endif
