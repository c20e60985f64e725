/* Processes that give up privileges. The cases of the group `root` must be started by root. */
#include "checker.h"

#include <grp.h>
#include <sys/prctl.h>

enum { NOBODY = 65534 };

static void stop_being_dumpable(void) {
    OK(prctl(PR_SET_DUMPABLE, 0));
}

/* Objects that were made before the change go on working, and so do new ones. */
static void verify_connections_across(void change(void)) {
    struct end *before = CONNECTED(.channel = true);
    change();
    rendezvous();
    verify_both_ways(before);
    OK(ibv_req_notify_cq(before->recv_cq, 0));
    TRANSFER(before, .opcode = IBV_WR_SEND);
    TARGET {
        expect_cq_event(before->recv_cq);
    }
    struct end *after = CONNECTED();
    verify_both_ways(after);
    end_destroy(after);
    end_destroy(before);
}

static void verify_child_may_open_the_device(void) {
    pid_t child = fork_bound();
    if (child == 0) {
        adapter_forget();
        verify_traffic(LOOPBACK());
        CHECK_EQ(prctl(PR_GET_DUMPABLE), 0);
        exit(0);
    }
    expect_clean_exit(child);
}

PAIR(privileges, not_dumpable_before_opening) {
    stop_being_dumpable();
    verify_both_ways(CONNECTED());
    CHECK_EQ(prctl(PR_GET_DUMPABLE), 0);
}

PAIR(privileges, not_dumpable_after_connecting) {
    verify_connections_across(stop_being_dumpable);
    CHECK_EQ(prctl(PR_GET_DUMPABLE), 0);
}

SOLO(privileges, child_that_is_not_dumpable_opens_the_device) {
    adapter();
    stop_being_dumpable();
    verify_child_may_open_the_device();
}

static void become(uid_t user) {
    OK(setgroups(0, NULL));
    OK(setgid(user));
    OK(setuid(user));
    /* Whatever fs.suid_dumpable says. */
    stop_being_dumpable();
}

static void become_different_users(void) {
    become(plays(ROLE_TARGET) ? NOBODY - 1 : NOBODY);
}

static void drop_root_on_one_side(void) {
    if (plays(ROLE_TARGET))
        become(NOBODY);
}

PAIR(root, dropped_before_opening) {
    become_different_users();
    verify_both_ways(CONNECTED());
    OK(access("/dev/infiniband/uverbs0", R_OK | W_OK));
}

PAIR(root, dropped_after_connecting) {
    verify_connections_across(become_different_users);
}

PAIR(root, dropped_on_one_side) {
    verify_connections_across(drop_root_on_one_side);
}

SOLO(root, worker_opens_the_device_after_its_parent_has_dropped) {
    adapter();
    become(NOBODY);
    verify_child_may_open_the_device();
}

/* The directory is removed first, so nothing can ever be in it. */
static void enter_empty_jail(void) {
    char jail[] = "jail-XXXXXX";
    int directory = SYS(open(MADE(mkdtemp(jail)), O_DIRECTORY | O_CLOEXEC));
    OK(rmdir(jail));
    OK(fchdir(directory));
    OK(chroot("."));
    OK(close(directory));
}

static void enter_jail_and_drop_root(void) {
    enter_empty_jail();
    become_different_users();
}

PAIR(root, chroot_after_connecting) {
    verify_connections_across(enter_empty_jail);
}

PAIR(root, chroot_and_dropped_after_connecting) {
    verify_connections_across(enter_jail_and_drop_root);
}

SOLO(root, worker_in_a_jail_uses_its_parents_device) {
    struct ibv_pd *pd = adapter()->pd;
    enter_jail_and_drop_root();
    pid_t child = fork_bound();
    if (child == 0) {
        CHECK(buffer_create(pd, KIB).mr);
        exit(0);
    }
    expect_clean_exit(child);
}

static void *exit_thread(void *result) {
    pthread_exit(result);
}

SOLO(root, process_in_a_jail_ends_with_its_last_thread) {
    pid_t child = fork_bound();
    if (child == 0) {
        adapter();
        /* The first pthread_exit loads the unwinder, which the jail lacks. */
        pthread_t thread;
        OK(pthread_create(&thread, NULL, exit_thread, NULL));
        OK(pthread_join(thread, NULL));
        enter_empty_jail();
        pthread_exit(NULL);
    }
    expect_clean_exit(child);
}
