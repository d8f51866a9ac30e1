// Measures the time for which a CPython process holds its GIL. Load it with LD_PRELOAD.
//
// take_gil signals the GIL's `switch_cond`, and drop_gil signals its `cond` (Python/ceval_gil.c). Both calls are
// intercepted here. The counters are written to the file that GIL_TIMER_PATH names, so another process can read them.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// The order of these fields in CPython's `struct _gil_runtime_state`.
struct GilConditions {
    pthread_cond_t cond;
    pthread_mutex_t mutex;
    pthread_cond_t switch_cond;
};

struct Counters {
    uint64_t is_enabled, wall_ns, cpu_ns, acquisition_count;
};

static int (*real_cond_signal)(pthread_cond_t *);
static struct GilConditions *gil;
// Both signals are sent with the GIL's mutex locked, so the following need no lock of their own.
static volatile struct Counters *counters;
static uint64_t take_wall_ns, take_cpu_ns;  // take_wall_ns is 0 if the current hold is not timed.

static uint64_t read_clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static void stop_timing(void) { counters = NULL; }

__attribute__((constructor)) static void initialize(void) {
    real_cond_signal = dlsym(RTLD_NEXT, "pthread_cond_signal");
    const char *path = getenv("GIL_TIMER_PATH");
    int descriptor = path ? open(path, O_RDWR) : -1;
    if (descriptor < 0) return;
    void *mapping = mmap(NULL, sizeof *counters, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    if (mapping != MAP_FAILED) counters = mapping;
    // A child process has another GIL.
    unsetenv("GIL_TIMER_PATH");
    pthread_atfork(NULL, NULL, stop_timing);
}

int pthread_cond_signal(pthread_cond_t *condition) {
    if (!counters) return real_cond_signal(condition);
    // The process's first signal comes from the interpreter's first take_gil.
    if (!gil) gil = (struct GilConditions *)((char *)condition - offsetof(struct GilConditions, switch_cond));
    if (condition == &gil->cond && take_wall_ns) {
        counters->wall_ns += read_clock_ns(CLOCK_MONOTONIC) - take_wall_ns;
        counters->cpu_ns += read_clock_ns(CLOCK_THREAD_CPUTIME_ID) - take_cpu_ns;
        counters->acquisition_count++;
        take_wall_ns = 0;
    }
    int status = real_cond_signal(condition);
    if (condition == &gil->switch_cond && counters->is_enabled) {
        take_cpu_ns = read_clock_ns(CLOCK_THREAD_CPUTIME_ID);
        take_wall_ns = read_clock_ns(CLOCK_MONOTONIC);
    }
    return status;
}
