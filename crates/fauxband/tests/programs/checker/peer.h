/*
 * Both processes of a PAIR case run the same body, which reads as one script:
 *
 *     TARGET { post_receive(...); }
 *     INITIATOR { POST(...); }
 *
 * Only the named side runs a step; both meet before and after it. Other code runs on both.
 * In a SOLO case the one process plays both roles.
 */
#pragma once

enum role { ROLE_INITIATOR = 1, ROLE_TARGET = 2 };

#define INITIATOR STEP(ROLE_INITIATOR)
#define TARGET STEP(ROLE_TARGET)
#define STEP(role) \
    for (bool pending_ = (mark_step(__FILE__, __LINE__), rendezvous(), true); pending_; \
         pending_ = false, rendezvous()) \
        if (plays(role))

/* Gives both sides the target's value of a variable. */
#define SHARE_FROM_TARGET(variable) share_from_target(&(variable), sizeof(variable))

bool plays(enum role role);
/* At first the main process is the initiator and its child the target. */
void swap_roles(void);
void rendezvous(void);
/* Replaces the bytes with the other side's. */
void trade(void *bytes, size_t length);
void share_from_target(void *bytes, size_t length);

/* For the main process: its child, and how to carry on once that has ended. */
pid_t peer_pid(void);
void peer_forget(void);
/* For a forked child, which has no other side. */
void peer_play_both(void);
int peer_socket(void);

void peer_begin(const char *case_name);
void peer_finish(void);
/* Until the child, if there is one, has ended well. */
void peer_wait(void);
