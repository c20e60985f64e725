/* The command line, the list of cases, and the processes they run in. */
#include "checker.h"

#include <inttypes.h>
#include <sys/prctl.h>

enum { CASE_SECONDS = 180, GRACE_SECONDS = 10 };

static struct test_case *cases;
static int inherited = -1;

void register_case(struct test_case *entry) {
    struct test_case **place = &cases;
    while (*place && strcmp((*place)->name, entry->name) < 0)
        place = &(*place)->next;
    entry->next = *place;
    *place = entry;
}

pid_t fork_bound(void) {
    pid_t parent = getpid(), child = SYS(fork());
    if (child == 0) {
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        CHECK_EQ(getppid(), parent);
    }
    return child;
}

void exec_routine(const char *name, int descriptor, uint64_t seed) {
    char descriptor_text[16], seed_text[24];
    snprintf(descriptor_text, sizeof descriptor_text, "%d", descriptor);
    snprintf(seed_text, sizeof seed_text, "%" PRIu64, seed);
    OK(fcntl(descriptor, F_SETFD, 0));
    /* Under Valgrind the link itself leads to Valgrind. */
    char program[PATH_MAX] = {0};
    SYS(readlink("/proc/self/exe", program, sizeof program - 1));
    execl(program, "checker", name, "--child", descriptor_text, "--seed", seed_text, NULL);
    FAIL("cannot execute this program again: %m");
}

pid_t spawn_routine(const char *name, const char *node, int descriptor, uint64_t seed) {
    pid_t child = fork_bound();
    if (child == 0) {
        OK(setenv("FAUXBAND_NODE", node, 1));
        exec_routine(name, descriptor, seed);
    }
    return child;
}

int inherited_descriptor(void) {
    return inherited;
}

void expect_clean_exit(pid_t child) {
    int status;
    WAIT_UNTIL(SYS(waitpid(child, &status, WNOHANG)) == child);
    REQUIRE(status == 0, "process %d ended with wait status %#x", child, status);
}

static int signal_and_wait(pid_t child, int signal) {
    int status;
    OK(kill(child, signal));
    SYS(waitpid(child, &status, WUNTRACED));
    return status;
}

void kill_child(pid_t child) {
    int status = signal_and_wait(child, SIGKILL);
    REQUIRE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL,
            "process %d ended by itself with wait status %#x", child, status);
}

void stop_child(pid_t child) {
    int status = signal_and_wait(child, SIGSTOP);
    REQUIRE(WIFSTOPPED(status), "process %d ended with wait status %#x", child, status);
}

static void run_here(const struct test_case *entry) {
    check_begin(entry->name, inherited < 0 ? "main" : "child", run_seed());
    if (entry->kind != KIND_ROUTINE)
        watchdog(CASE_SECONDS);
    if (entry->kind == KIND_PAIR) {
        peer_begin(entry->name);
        traits_meet();
    }
    entry->body();
    if (entry->kind == KIND_PAIR)
        peer_finish();
}

static bool passes_in_own_process(const struct test_case *entry) {
    uint64_t start = now();
    pid_t child = fork_bound();
    if (child == 0) {
        run_here(entry);
        exit(0);
    }
    int status;
    while (SYS(waitpid(child, &status, WNOHANG)) != child) {
        if (now() - start > (CASE_SECONDS + GRACE_SECONDS) * SECOND)
            OK(kill(child, SIGKILL));
        sleep_for(2 * MILLISECOND);
    }
    if (WIFSIGNALED(status))
        fprintf(stderr, "FAIL %s: %s\n", entry->name, strsignal(WTERMSIG(status)));
    bool skipped = status == W_EXITCODE(SKIPPED, 0);
    const char *outcome = skipped ? "skipped" : status ? "FAILED" : "ok";
    printf("%s %s (%" PRIu64 " ms)\n", outcome, entry->name, (now() - start) / MILLISECOND);
    return status == 0 || skipped;
}

static bool is_selected(const struct test_case *entry, const char *selection) {
    size_t length = strlen(selection);
    return (entry->kind != KIND_ROUTINE || inherited >= 0) &&
           strncmp(entry->name, selection, length) == 0 &&
           (entry->name[length] == '\0' || entry->name[length] == '/');
}

static int run_selection(const char *selection) {
    unsigned selected = 0, failed = 0;
    for (struct test_case *entry = cases; entry; entry = entry->next)
        selected += is_selected(entry, selection);
    if (selected == 0) {
        fprintf(stderr, "checker: no group or case is named %s; try --list\n", selection);
        return 2;
    }
    for (struct test_case *entry = cases; entry; entry = entry->next) {
        if (!is_selected(entry, selection))
            continue;
        /* A lone case stays in this process, where a debugger or a leak checker sees it. */
        if (selected == 1)
            run_here(entry);
        else
            failed += !passes_in_own_process(entry);
    }
    if (failed)
        fprintf(stderr, "checker: %u of %u cases failed\n", failed, selected);
    return failed != 0;
}

static int usage(void) {
    fputs("usage: checker --list | GROUP[/CASE] [--seed N] | stress [--rounds N] [--seed N]\n",
          stderr);
    return 2;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (argc == 2 && strcmp(argv[1], "--list") == 0) {
        for (struct test_case *entry = cases; entry; entry = entry->next)
            if (entry->kind != KIND_ROUTINE)
                puts(entry->name);
        return 0;
    }
    if (argc % 2 != 0)
        return usage();

    uint64_t seed = 1, rounds = 100;
    for (int i = 2; i < argc; i += 2) {
        char *rest;
        uint64_t value = strtoull(argv[i + 1], &rest, 0);
        if (rest == argv[i + 1] || *rest)
            return usage();
        if (strcmp(argv[i], "--seed") == 0)
            seed = value;
        else if (strcmp(argv[i], "--rounds") == 0)
            rounds = value;
        else if (strcmp(argv[i], "--child") == 0)
            inherited = value;
        else
            return usage();
    }
    check_begin(argv[1], "main", seed);
    if (strcmp(argv[1], "stress") != 0)
        return run_selection(argv[1]);
    run_stress(rounds);
    return 0;
}
