// A clock that moves only when the benchmark moves it. Preloaded into Python under callgrind.
//
// Callgrind slows the steps about fifty times. On the real clock, work that is done once a second would then be
// counted fifty times too often. Here each timed wait of any thread ends when the steps have added up to its length.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

#define SECOND 1000000000L
#define SLOWDOWN 50
#define SLEEPERS 64

// Ahead of the real clocks, so that a deadline which reaches the kernel never passes.
static _Atomic long now = 4000000000L * SECOND;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sleeper { sem_t *semaphore; long deadline; int expired; } sleepers[SLEEPERS];
static _Atomic int awake;
static __thread int was_woken;

int clock_gettime(clockid_t clock, struct timespec *time) {
    long nanoseconds = now += 1000;
    if (clock == CLOCK_THREAD_CPUTIME_ID || clock == CLOCK_PROCESS_CPUTIME_ID) {
        syscall(SYS_clock_gettime, clock, time);
        nanoseconds = (time->tv_sec * SECOND + time->tv_nsec) / SLOWDOWN;
    }
    *time = (struct timespec){nanoseconds / SECOND, nanoseconds % SECOND};
    return 0;
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *time, struct timespec *left) { return 0; }

// Python's locks and events wait here.
int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *until) {
    struct sleeper *own = sleepers;
    pthread_mutex_lock(&lock);
    while (own->semaphore) own++;
    *own = (struct sleeper){semaphore, until->tv_sec * SECOND + until->tv_nsec, 0};
    awake -= was_woken;
    pthread_mutex_unlock(&lock);
    while (sem_wait(semaphore)) {}
    pthread_mutex_lock(&lock);
    was_woken = own->expired;
    own->semaphore = 0;
    pthread_mutex_unlock(&lock);
    errno = ETIMEDOUT;
    return -was_woken;
}

int sem_timedwait(sem_t *semaphore, const struct timespec *until) { return sem_clockwait(semaphore, 0, until); }

void skip(double seconds) { now += (long)(seconds * SECOND); }

// Returns when the threads whose time has come are waiting again.
void move_to(double seconds) {
    now = seconds * SECOND > now ? seconds * SECOND : now;
    pthread_mutex_lock(&lock);
    for (struct sleeper *each = sleepers; each < sleepers + SLEEPERS; each++)
        if (each->semaphore && !each->expired && each->deadline <= now) {
            each->expired = 1;
            awake++;
            sem_post(each->semaphore);
        }
    pthread_mutex_unlock(&lock);
    CALLGRIND_TOGGLE_COLLECT;
    for (int tries = 0; awake > 0 && tries < 10000; tries++) syscall(SYS_nanosleep, &(struct timespec){0, 2000000}, 0);
    CALLGRIND_TOGGLE_COLLECT;
    awake = 0;
}

static void forget_other_threads(void) {
    for (int at = 0; at < SLEEPERS; at++) sleepers[at].semaphore = 0;
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void at_start(void) { pthread_atfork(0, 0, forget_other_threads); }

void begin_counting(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_ZERO_STATS; }

void write_count(const char *name) { CALLGRIND_DUMP_STATS_AT(name); }
