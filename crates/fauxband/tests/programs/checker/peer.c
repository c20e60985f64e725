#include "checker.h"

#include <sys/socket.h>

static unsigned roles = ROLE_INITIATOR | ROLE_TARGET;
static int control = -1;
static pid_t child;

void peer_begin(const char *case_name) {
    control = inherited_descriptor();
    roles = control < 0 ? ROLE_INITIATOR : ROLE_TARGET;
    if (control >= 0)
        return;
    int sockets[2];
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets));
    child = spawn_routine(case_name, "node2", sockets[1], run_seed());
    OK(close(sockets[1]));
    control = sockets[0];
}

void peer_finish(void) {
    rendezvous();
    peer_wait();
}

void peer_wait(void) {
    if (child)
        expect_clean_exit(child);
}

void peer_forget(void) {
    OK(close(control));
    control = -1;
    child = 0;
}

void peer_play_both(void) {
    peer_forget();
    roles = ROLE_INITIATOR | ROLE_TARGET;
}

pid_t peer_pid(void) {
    CHECK(child > 0);
    return child;
}

int peer_socket(void) {
    return control;
}

bool plays(enum role role) {
    return roles & role;
}

void swap_roles(void) {
    CHECK(control >= 0);
    roles ^= ROLE_INITIATOR | ROLE_TARGET;
}

static _Noreturn void report_lost_peer(void) {
    int status;
    if (child && waitpid(child, &status, 0) == child && WIFSIGNALED(status))
        FAIL("the other process died: %s", strsignal(WTERMSIG(status)));
    FAIL("the other process ended early");
}

void trade(void *bytes, size_t length) {
    if (control < 0)
        return;
    if (send(control, bytes, length, MSG_NOSIGNAL) < 0)
        report_lost_peer();
    ssize_t received = TEMP_FAILURE_RETRY(recv(control, bytes, length, MSG_TRUNC));
    if (received <= 0)
        report_lost_peer();
    REQUIRE((size_t)received == length, "the two processes are out of step");
}

void rendezvous(void) {
    char token = 0;
    trade(&token, sizeof token);
}

void share_from_target(void *bytes, size_t length) {
    char copy[length];
    memcpy(copy, bytes, length);
    trade(copy, length);
    if (!plays(ROLE_TARGET))
        memcpy(bytes, copy, length);
}
