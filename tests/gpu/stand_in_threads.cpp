/* Plays a CUDA grid on one CPU thread, with a fibre for each thread of a block. A warp runs as far
 * ahead of the others as it can, first to last and last to first by turns, and so does a lane, so
 * that a missing barrier shows. */
#include <ucontext.h>

#include "base/half.h"
#include "stand_in_cuda.h"

enum { WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 513 * 64 /* to spread over the cache */ };
enum State { AT_WARP, AT_BLOCK, ENDED };

dim3 threadIdx, blockIdx, gridDim;
static void *scheduler[5], *fibres[MOST_THREADS][5];
static State states[MOST_THREADS];
static unsigned brought[MOST_THREADS], met[WARP];
static int count_met;
static void (*kernel)(void **), **arguments;

/* The compiler's jumps are several times as quick as the C library's. */
__attribute__((noinline)) static void jump(void **place)
{
    __builtin_longjmp(place, 1);
}

/* noipa: or callers would keep values in the registers that these seem to leave alone. */
__attribute__((noipa)) static void wait(State state, unsigned value)
{
    states[threadIdx.x] = state;
    brought[threadIdx.x] = value;
    if (!__builtin_setjmp(fibres[threadIdx.x]))
        jump(scheduler);
}

static void serve()
{
    for (;;) {
        wait(ENDED, 0);
        kernel(arguments);
    }
}

__attribute__((noipa)) static void resume(unsigned thread)
{
    threadIdx.x = thread;
    if (!__builtin_setjmp(scheduler))
        jump(fibres[thread]);
}

__attribute__((constructor)) static void make_fibres()
{
    static char stacks[MOST_THREADS][STACK_BYTES];
    for (threadIdx.x = 0; threadIdx.x < MOST_THREADS; threadIdx.x++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[threadIdx.x], 0, STACK_BYTES};
        makecontext(&context, serve, 0);
        if (!__builtin_setjmp(scheduler))
            setcontext(&context);
    }
}

/* Each of these two fails if some wait where others never come. */
static bool run_warp(unsigned first, bool backwards)
{
    for (;;) {
        int waiting = 0;
        for (unsigned i = 0; i < WARP; i++) {
            unsigned thread = first + (backwards ? WARP - 1 - i : i);
            resume(thread);
            waiting += states[thread] == AT_WARP;
        }
        if (waiting < WARP)
            return waiting == 0;
        memcpy(met, &brought[first], sizeof met);
    }
}

static bool run_block(unsigned threads, bool backwards)
{
    for (;;) {
        for (unsigned i = 0; i < threads; i += WARP)
            if (!run_warp(backwards ? threads - WARP - i : i, backwards))
                return false;
        unsigned waiting = count_met = 0;
        for (unsigned thread = 0; thread < threads; thread++) {
            waiting += states[thread] == AT_BLOCK;
            count_met += brought[thread] != 0;
        }
        if (waiting < threads)
            return waiting == 0;
    }
}

extern "C" bool play(void (*entry)(void **), dim3 *grid, unsigned threads, void **given,
                     bool backwards)
{
    kernel = entry, arguments = given, gridDim = *grid;
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
                if (!run_block(threads, backwards ^= true))
                    return false;
    return true;
}

int __syncthreads_count(int is_true)
{
    wait(AT_BLOCK, is_true);
    return count_met;
}

const unsigned *meet_warp(unsigned value)
{
    wait(AT_WARP, value);
    return met;
}

float __shfl_xor_sync(unsigned, float value, int span)
{
    return ucm_float_of_bits(meet_warp(ucm_bits_of_float(value))[threadIdx.x % WARP ^ span]);
}

unsigned __ballot_sync(unsigned, int is_true)
{
    const unsigned *lanes = meet_warp(is_true != 0);
    unsigned bits = 0;
    for (int lane = 0; lane < WARP; lane++)
        bits |= lanes[lane] << lane;
    return bits;
}

float float_of_half(unsigned short bits)
{
    return ucm_float_of_half(bits);
}

unsigned short nearest_half(float value)
{
    return ucm_half_of_float(value);
}

int __dp4a(int a, int b, int sum)
{
    for (int shift = 0; shift < 32; shift += 8)
        sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}

int min(int a, int b)
{
    return a < b ? a : b;
}

int max(int a, int b)
{
    return a > b ? a : b;
}
