/* Preloaded, this puts a process's wall clock UCM_CLOCK_LEAD seconds ahead. The times of files stay
 * as the server gave them. */
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int shifted_clock(clockid_t clock, struct timespec *time) __asm__("clock_gettime");

int shifted_clock(clockid_t clock, struct timespec *time)
{
    const char *lead = getenv("UCM_CLOCK_LEAD");
    int rc = (int)syscall(SYS_clock_gettime, clock, time);
    if (rc == 0 && clock == CLOCK_REALTIME && lead)
        time->tv_sec += strtol(lead, NULL, 10);
    return rc;
}
