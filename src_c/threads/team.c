#include "threads/team.h"

#include <math.h>
#include <stdalign.h>
#include <stdatomic.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "include/sizes.h"
#include "include/system.h"
#include "threads/budget.h"
#include "threads/float_mode.h"

enum { SPINS_BEFORE_YIELD = 512 };

/* A poll takes Python's GIL, which can cost milliseconds when other threads want it. */
static const double SECONDS_BETWEEN_POLLS = 0.05;

enum { EMPTY, POSTED, TAKEN, DISMISSED, VACANT };

/* Mailboxes are two cache lines apart, because CPUs fetch lines in pairs. */
typedef struct {
    alignas(2 * CACHE_LINE) atomic_int state;
    lstmext_task *task;
    void *context;
    size_t count;
} mailbox;

struct lstmext_team {
    mailbox *mailboxes;  /* by thread */
    mailbox *assistants; /* by the task that they assist; NULL on one thread */
    const lstmext_call *call;
    uintptr_t leader;
    lstmext_float_mode callers_mode;
    double next_poll;
    atomic_bool stopped, assisted;
};

/* ---- Interruption ---- */

bool lstmext_should_stop(lstmext_team *team) {
    if (team->stopped) return true;
    if (!team->call->interrupted || lstmext_thread_id() != team->leader) return false;
    const double now = lstmext_wall_seconds();
    if (now < team->next_poll) return false;
    if (team->next_poll > 0) {
        lstmext_restore_float_mode(team->callers_mode);
        team->stopped = team->call->interrupted(team->call->context);
        lstmext_enter_float_mode(true);
    }
    team->next_poll = now + SECONDS_BETWEEN_POLLS;
    return team->stopped;
}

/* ---- Sharing work ---- */

/* Takes one turn of a waiting loop. A long wait offers the core to whichever thread is being waited for. */
static void wait_a_moment(lstmext_team *team, size_t *spins) {
    if (++*spins % SPINS_BEFORE_YIELD == 0) {
        lstmext_should_stop(team);
        lstmext_yield_core();
    }
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool try_task(mailbox *box, size_t index) {
    int posted = POSTED;
    if (!atomic_compare_exchange_strong(&box->state, &posted, TAKEN)) return false;
    box->task(box->context, index, box->count);
    atomic_store_explicit(&box->state, EMPTY, memory_order_release);
    return true;
}

static void post(mailbox *box, size_t count, lstmext_task *task, void *context) {
    box->task = task;
    box->context = context;
    box->count = count;
    atomic_store_explicit(&box->state, POSTED, memory_order_release);
}

static void await(lstmext_team *team, const mailbox *box) {
    for (size_t spins = 0; box->state != EMPTY;) wait_a_moment(team, &spins);
}

static void serve(lstmext_team *team, mailbox *box, size_t index) {
    size_t spins = 0;
    for (int state; (state = box->state) != DISMISSED;) {
        if (state == POSTED && try_task(box, index)) {
            spins = 0;
            lstmext_should_stop(team); /* an assisting leader is still the one to hear Ctrl-C */
        } else {
            wait_a_moment(team, &spins);
        }
    }
}

void lstmext_share(lstmext_team *team, size_t count, lstmext_task *task, void *context) {
    for (size_t index = 1; index < count; index++) post(&team->mailboxes[index], count, task, context);
    task(context, 0, count);
    for (size_t index = 1; index < count; index++)
        if (team->mailboxes[index].state == POSTED) try_task(&team->mailboxes[index], index);
    for (size_t index = 1; index < count; index++) await(team, &team->mailboxes[index]);
}

/* ---- Assistants ---- */

typedef struct {
    lstmext_team *team;
    lstmext_task *task;
    void *context;
} long_job;

/* A post is vacant only while its task runs, so nobody waits on a task that no thread has started. */
static void work_then_assist(void *context, size_t index, size_t count) {
    const long_job *job = context;
    mailbox *assistants = job->team->assistants;
    assistants[index].state = VACANT;
    job->task(job->context, index, count);
    assistants[index].state = DISMISSED;
    for (size_t offset = 1; offset < count; offset++) {
        mailbox *box = &assistants[(index + offset) % count];
        if (atomic_compare_exchange_strong(&box->state, &(int){VACANT}, EMPTY)) serve(job->team, box, 1);
    }
}

void lstmext_share_and_assist(lstmext_team *team, size_t count, lstmext_task *task, void *context) {
    if (count == 1)
        task(context, 0, 1);
    else
        lstmext_share(team, count, work_then_assist, &(long_job){team, task, context});
}

bool lstmext_has_assistant(const lstmext_team *team, size_t seat) {
    return team->assistants && team->assistants[seat].state == EMPTY;
}

void lstmext_share_with_assistant(lstmext_team *team, size_t seat, lstmext_task *task, void *context) {
    mailbox *box = &team->assistants[seat];
    if (!team->assisted) team->assisted = true; /* a write at every step would bounce the line */
    post(box, 2, task, context);
    task(context, 0, 2);
    if (box->state == POSTED) try_task(box, 1);
    await(team, box);
}

bool lstmext_was_assisted(const lstmext_team *team) { return team->assisted; }

/* ---- Starting threads ---- */

#ifdef _OPENMP
static void help(lstmext_team *team, size_t index) {
    const lstmext_float_mode own_mode = lstmext_enter_float_mode(true);
    serve(team, &team->mailboxes[index], index);
    lstmext_restore_float_mode(own_mode);
}

/* OpenMP may start fewer threads than asked; the leader then takes their tasks. */
static void lead_helpers(lstmext_team *team, size_t size, void (*lead)(lstmext_team *, void *),
                         void *context) {
    mailbox mailboxes[size], assistants[size];
    for (size_t index = 0; index < size; index++) {
        atomic_init(&mailboxes[index].state, EMPTY);
        atomic_init(&assistants[index].state, DISMISSED);
    }
    team->assistants = assistants;
    team->mailboxes = mailboxes;
    /* New threads inherit the mode of the thread that starts them, and outlive this call. */
    lstmext_restore_float_mode(team->callers_mode);
    const double start = lstmext_wall_seconds();
    double least_running = INFINITY;
#pragma omp parallel num_threads((int)size) reduction(min : least_running)
    {
        const double running_before = lstmext_thread_seconds();
        if (omp_get_thread_num() > 0) {
            help(team, (size_t)omp_get_thread_num());
        } else {
            lstmext_enter_float_mode(true);
            lead(team, context);
            for (size_t index = 1; index < size; index++) mailboxes[index].state = DISMISSED;
        }
        least_running = lstmext_thread_seconds() - running_before;
    }
    lstmext_report_running(lstmext_wall_seconds() - start, least_running);
}
#endif

lstmext_status lstmext_with_team(size_t size, const lstmext_call *call,
                                 void (*lead)(lstmext_team *team, void *context), void *context) {
    lstmext_team team = {
        .call = call, .leader = lstmext_thread_id(), .callers_mode = lstmext_enter_float_mode(true)};
    if (size == 1) lead(&team, context);
#ifdef _OPENMP
    else
        lead_helpers(&team, size, lead, context);
#endif
    lstmext_restore_float_mode(team.callers_mode);
    return team.stopped ? LSTMEXT_INTERRUPTED : LSTMEXT_OK;
}
