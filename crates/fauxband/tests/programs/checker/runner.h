/* Declaring cases, and starting this program again as another process. */
#pragma once

enum case_kind { KIND_SOLO, KIND_PAIR, KIND_ROUTINE };

struct test_case {
    const char *name;
    enum case_kind kind;
    void (*body)(void);
    struct test_case *next;
};

/* A case in one process. */
#define SOLO(group, name) DEFINE_CASE(group, name, KIND_SOLO)
/* A case whose body runs in two processes, the second on node2: see peer.h. */
#define PAIR(group, name) DEFINE_CASE(group, name, KIND_PAIR)
/* Not a case, and not listed: the main function of a process that a case starts. */
#define ROUTINE(group, name) DEFINE_CASE(group, name, KIND_ROUTINE)

#define DEFINE_CASE(group, name, kind) \
    static void group##_##name(void); \
    __attribute__((constructor)) static void register_##group##_##name(void) { \
        static struct test_case entry = {#group "/" #name, kind, group##_##name, NULL}; \
        register_case(&entry); \
    } \
    static void group##_##name(void)

void register_case(struct test_case *entry);

/* A fork whose child dies with the calling thread. */
pid_t fork_bound(void);
/* Runs `name` in a new image, which finds `descriptor` by inherited_descriptor(). */
_Noreturn void exec_routine(const char *name, int descriptor, uint64_t seed);
pid_t spawn_routine(const char *name, const char *node, int descriptor, uint64_t seed);
int inherited_descriptor(void);

/* Each waits until the child has ended or stopped. */
void expect_clean_exit(pid_t child);
void kill_child(pid_t child);
void stop_child(pid_t child);

void run_stress(unsigned rounds);
