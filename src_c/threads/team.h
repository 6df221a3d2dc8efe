/* The threads of one call. The calling thread leads: it runs the driver as serial code and shares out
 * tasks, and takes back any that a helper has not started, so it never waits for a thread to wake. */
#ifndef LSTMEXT_TEAM_H
#define LSTMEXT_TEAM_H

#include "include/lstmext.h"

typedef struct lstmext_team lstmext_team;

typedef void lstmext_task(void *context, size_t index, size_t count);

/* Calls lead(team, context) with `size` threads in the engine's floating-point mode. */
lstmext_status lstmext_with_team(size_t size, const lstmext_call *call,
                                 void (*lead)(lstmext_team *team, void *context), void *context);

/* Runs task(context, index, count) for each index below `count`, which is at most the team's size.
 * An index goes to the same thread whenever it can, so its weights stay in that core's cache. */
void lstmext_share(lstmext_team *team, size_t count, lstmext_task *task, void *context);

/* Does lstmext_share for long tasks, which seldom end together: cores differ in speed, and so do rows. A
 * thread whose task is done becomes the assistant of one that is still running. */
void lstmext_share_and_assist(lstmext_team *team, size_t count, lstmext_task *task, void *context);

/* Once the task with index `seat` has an assistant, it may share work in two as often as it likes. */
bool lstmext_has_assistant(const lstmext_team *team, size_t seat);
void lstmext_share_with_assistant(lstmext_team *team, size_t seat, lstmext_task *task, void *context);
bool lstmext_was_assisted(const lstmext_team *team);

/* Returns whether the call has been interrupted. Any thread of the team may ask. */
bool lstmext_should_stop(lstmext_team *team);

#endif
