/* The SIGBUS handler behind _faults.pyx. It is C because it runs on any thread, without Python. */
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

/* A range is never freed or reused, so the handler can walk the list without a lock. */
typedef struct Range {
    struct Range *next;
    void *start;
    _Atomic size_t size;  /* 0 once the mapping has gone. */
    _Atomic int faulted;
} Range;

static Range *_Atomic ranges;

/* The caller holds the GIL, as that of take_the_signal does. */
static Range *add_range(void *start, size_t size)
{
    Range *range = malloc(sizeof *range);
    if (range) {
        *range = (Range){ranges, start, size, 0};
        ranges = range;
    }
    return range;
}

/* Zeros take the file's place, so the thread can finish its work. The flag discards that work. */
static int absorbed(const void *address)
{
    for (Range *range = ranges; range; range = range->next) {
        size_t size = range->size;
        if ((uintptr_t)address - (uintptr_t)range->start < size) {
            range->faulted = 1;
            int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
            return mmap(range->start, size, PROT_READ, flags, -1, 0) != MAP_FAILED;
        }
    }
    return 0;
}

static void on_fault(const struct sigaction *previous, siginfo_t *info, void *context)
{
    /* Otherwise a process sent it. The codes for that are positive on macOS. */
    int is_fault = info->si_code > 0 && info->si_code != SI_USER && info->si_code != SI_QUEUE;
    int saved_errno = errno;
    int is_ours = is_fault && absorbed(info->si_addr);
    errno = saved_errno;
    if (is_ours || (previous->sa_handler == SIG_IGN && !is_fault))
        return;
    int is_fatal = previous->sa_handler == SIG_DFL || previous->sa_handler == SIG_IGN;
    if (is_fatal || previous->sa_flags & SA_RESETHAND)
        signal(SIGBUS, SIG_DFL);
    if (is_fatal)
        raise(SIGBUS);
    else if (previous->sa_flags & SA_SIGINFO)
        previous->sa_sigaction(SIGBUS, info, context);
    else
        previous->sa_handler(SIGBUS);
}

/* Each handler that we displace gets an entry point of its own. faulthandler passes a signal on by
 * restoring the handler that it found, so with one entry point the two would call each other. */
#define ENTRIES(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
#define DEFINE_ENTRY(i) \
    static void entry_##i(int number, siginfo_t *info, void *context) \
    { \
        on_fault(&displaced[i], info, context); \
    }
#define NAME_ENTRY(i) entry_##i,

enum { N_ENTRIES = 8 };
static struct sigaction displaced[N_ENTRIES];
static int n_displaced;
ENTRIES(DEFINE_ENTRY)
static void (*const entries[N_ENTRIES])(int, siginfo_t *, void *) = {ENTRIES(NAME_ENTRY)};

/* Become the first handler, unless we are. faulthandler ends the process if it is asked first. */
static void take_the_signal(void)
{
    struct sigaction current, own = {.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER};
    sigaction(SIGBUS, NULL, &current);
    int i;
    for (i = 0; i < n_displaced && displaced[i].sa_handler != current.sa_handler; i++)
        if (current.sa_sigaction == entries[i])
            return;
    if (i == N_ENTRIES)
        return;
    n_displaced += i == n_displaced;
    displaced[i] = current;
    own.sa_sigaction = entries[i];
    sigemptyset(&own.sa_mask);
    sigaction(SIGBUS, &own, NULL);
}
